"""`init`: the template, fitted to a project that may already have files of the same names."""

from __future__ import annotations

import json
import os
import re
import shlex
from pathlib import Path
from string import Template

from msgspec.structs import replace

from tflaunch.protocol.errors import SpecError
from tflaunch.protocol.files import atomic_write
from tflaunch.protocol.messages import say
from tflaunch.render.build_context import ignore_file
from tflaunch.render.dockerfile import TEMPLATE, VENDORED, dockerfile
from tflaunch.render.manifest import HEADER, render
from tflaunch.render.wheel import WHEEL_NAME, own_wheel
from tflaunch.spec.document import parse
from tflaunch.spec.load import DEFAULT_NAME, SpecOptions, load_spec

COMPOSE_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
USUAL_SCRIPTS = ("train.py", "main.py", "src/train.py", "src/main.py")


class Project:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        plain = re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower())
        self.name = plain.lstrip("-0123456789")[:50].rstrip("-") or "train"
        self.script = self._find_script()
        self.dockerfile = "tflaunch.Dockerfile" if self._is_theirs("Dockerfile", VENDORED) else "Dockerfile"
        # A new compose.yaml would silently take the place of their docker-compose.yml.
        has_compose = any(self._is_theirs(name, HEADER) for name in COMPOSE_NAMES)
        self.compose = "compose.tflaunch" if has_compose else "compose"

    def fill(self) -> None:
        spec = self.folder / DEFAULT_NAME
        if spec.exists():
            # A bad spec stops everything before anything is written.
            load_spec(SpecOptions(str(spec)), {})
        self.folder.mkdir(parents=True, exist_ok=True)
        self._add(DEFAULT_NAME, self._spec())
        self._add_image()
        self._add_manifests()
        if not (self.folder / self.script).exists():
            say(f"found no training script: write {self.script}, or name yours under deploy.command")
        chosen = "" if self.compose == "compose" else f" -f {self.compose}.yaml"
        move = "" if self.folder == Path() else f"cd {shlex.quote(str(self.folder))} && "
        say(f"next: {move}docker compose{chosen} up --build (with no GPU: -f {self.compose}.cpu.yaml)")

    def _find_script(self) -> str:
        usual = [name for name in USUAL_SCRIPTS if (self.folder / name).is_file()]
        scripts = [path for path in sorted(self.folder.glob("*.py")) if path.is_file()]
        training = [path.name for path in scripts if re.search(rb"\.fit\(|GradientTape", path.read_bytes())]
        return next(iter([*usual, *training]), USUAL_SCRIPTS[0])

    def _is_theirs(self, name: str, mark: str) -> bool:
        path = self.folder / name
        return os.path.lexists(path) and not (path.is_file() and mark.encode() in path.read_bytes())

    def _add(self, name: str, content: str | bytes) -> None:
        path = self.folder / name
        if os.path.lexists(path):
            say(f"kept  {path}")
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(content.encode() if isinstance(content, str) else content)
        say(f"wrote {path}")

    def _owner(self) -> str:
        status = self.folder.stat()
        return f"{status.st_uid}:{status.st_gid}"

    def _spec(self) -> str:
        return Template((TEMPLATE / DEFAULT_NAME).read_text()).substitute(
            name=self.name,
            script=json.dumps(self.script, ensure_ascii=False),
            user=self._owner(),
            dockerfile=self.dockerfile,
        )

    def _add_image(self) -> None:
        self._add("requirements.txt", "# What the code needs besides TensorFlow, which the image already has.\n")
        self._add(self.dockerfile, dockerfile([f"/app/{self.script}"]))
        # BuildKit prefers an ignore file that is named after the Dockerfile, so theirs keeps serving their own builds.
        own_file = self.dockerfile != "Dockerfile" or self._is_theirs(".dockerignore", VENDORED)
        self._add(f"{self.dockerfile * own_file}.dockerignore", ignore_file(self.folder))
        for name in ("cpu.lock", "cuda.lock", "install.py", "entrypoint.py"):
            self._add(f"{VENDORED}/{name}", (TEMPLATE / name).read_bytes())
        if not any((self.folder / VENDORED).glob("tflaunch-*.whl")):
            self._add(f"{VENDORED}/{WHEEL_NAME}", own_wheel())

    def _add_manifests(self) -> None:
        spec = self.folder / DEFAULT_NAME
        document = parse(spec.read_bytes(), str(spec)).value
        profiles = document.get("profiles") if isinstance(document, dict) else None
        known = profiles.value if profiles and isinstance(profiles.value, dict) else {}
        given = load_spec(SpecOptions(str(spec)), {}).places

        def options(profile: str | None, **defaults: str) -> SpecOptions:
            """Their own spec may say nothing of containers, and is not ours to edit."""
            settings = {f"deploy.{key.replace('_', '.')}": value for key, value in defaults.items()}
            unsaid = tuple(f"{key}={value}" for key, value in settings.items() if key not in given)
            return SpecOptions(str(spec), profile if profile in known else None, None, unsaid)

        image = f"{self.name}:latest"
        local = {"compose_build": self.dockerfile, "compose_code": ".", "user": self._owner()}
        self._add_manifest(f"{self.compose}.yaml", "compose", options(None, image=image, **local))
        cpu = options("cpu", **local)
        if not cpu.profile:
            cpu = replace(cpu, gpus="none", settings=(*cpu.settings, f"deploy.image={self.name}:cpu"))
        self._add_manifest(f"{self.compose}.cpu.yaml", "compose", cpu)
        job = "k8s/tflaunch.yaml" if self._is_theirs("k8s/job.yaml", HEADER) else "k8s/job.yaml"
        if self._add_manifest(job, "k8s", options("cluster", name=self.name, image=image)):
            self._add("k8s/kustomization.yaml", f"resources: [{Path(job).name}]\n")

    def _add_manifest(self, name: str, target: str, options: SpecOptions) -> bool:
        try:
            text, notices = render(target, load_spec(options, {}), options, (self.folder / name).parent)
        except SpecError as error:
            say(f"left out {self.folder / name}: {error}")
            return False
        self._add(name, text)
        for notice in notices:
            say(notice)
        return True
