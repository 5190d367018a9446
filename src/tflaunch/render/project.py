"""`init`: the template, fitted to a project that may already have files of the same names."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from string import Template

from msgspec.structs import replace

from tflaunch.protocol.errors import SpecError
from tflaunch.protocol.files import atomic_write
from tflaunch.protocol.messages import say
from tflaunch.render.base_image import settle_base
from tflaunch.render.build_context import describe_left_out, files_let_in, ignore_file
from tflaunch.render.dependencies.find import MAIN_FILE, find_dependencies
from tflaunch.render.dependencies.system import COMPILER, NEEDED_BY, OPENGL, listed_in
from tflaunch.render.dockerfile import VENDORED, dockerfile
from tflaunch.render.imports import missing_imports
from tflaunch.render.manifest import HEADER, render
from tflaunch.render.script import USUAL_SCRIPTS, find_command, only_defines
from tflaunch.render.wheel import TEMPLATE, WHEEL_NAME, own_wheel
from tflaunch.render.workload import APP, Workload
from tflaunch.spec.document import parse
from tflaunch.spec.layers import profile_names
from tflaunch.spec.load import DEFAULT_NAME, SpecOptions, load_spec

COMPOSE_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")


class Project:
    """Reads the project when it is made, so that a fault in it stops `init` before anything is written."""

    def __init__(self, folder: Path, base: str | None = None) -> None:
        self.folder = folder
        plain = re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower())
        self.name = plain.lstrip("-0123456789")[:50].rstrip("-") or "train"
        self.dockerfile = "tflaunch.Dockerfile" if self._is_theirs("Dockerfile", VENDORED) else "Dockerfile"
        # BuildKit prefers an ignore file that is named after the Dockerfile, so theirs keeps serving their own builds.
        own_file = self.dockerfile != "Dockerfile" or self._is_theirs(".dockerignore", VENDORED)
        self.ignore_file = f"{self.dockerfile * own_file}.dockerignore"
        # A new compose.yaml would silently take the place of their docker-compose.yml.
        has_compose = any(self._is_theirs(name, HEADER) for name in COMPOSE_NAMES)
        self.compose = "compose.tflaunch" if has_compose else "compose"
        spec = folder / DEFAULT_NAME
        given = Workload(load_spec(SpecOptions(str(spec)), {}), folder).command if spec.exists() else []
        self.dependencies = find_dependencies(folder)
        self.base = settle_base(self.dependencies, base, folder / self.dockerfile)
        self.command = given or find_command(folder, self.dependencies.commands) or [USUAL_SCRIPTS[0]]
        names = dict.fromkeys(entry.name for entry in self.dependencies.requirements if entry.applies())
        self.system_needs = {name: NEEDED_BY[name] for name in names if name in NEEDED_BY}
        self.system_needs |= dict.fromkeys(self.dependencies.compiled, COMPILER)

    def fill(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._add(DEFAULT_NAME, self._spec())
        self._add_image()
        self._add_manifests()
        let_in = files_let_in(self.folder, self.folder / self.ignore_file)
        self._say_what_the_image_holds(let_in)
        if obstacle := self._obstacle(let_in):
            say(f"next: {obstacle}, and run `tflaunch init` again")
            return
        say("for a Slurm cluster: set deploy.slurm, and run `tflaunch render slurm -o train.sbatch`")
        chosen = "" if self.compose == "compose" else f" -f {self.compose}.yaml"
        move = "" if self.folder == Path() else f"cd {shlex.quote(str(self.folder))} && "
        say(f"next: {move}docker compose{chosen} up --build (with no GPU: -f {self.compose}.cpu.yaml)")

    def _say_what_the_image_holds(self, let_in: set[Path]) -> None:
        if files := ", ".join(dict.fromkeys(map(str, self.dependencies.files_read))):
            say(f"each build reads the dependencies from {files}")
        for notice in (*self.base.notices, *dict.fromkeys(self.dependencies.notices)):
            say(notice)
        for name, packages in self.system_needs.items():
            advice = "add these to" if self._unlisted(packages) else "listed under"
            say(f"{name} needs {' and '.join(packages)}: {advice} deploy.system_packages in {DEFAULT_NAME}")
        if left_out := describe_left_out(self.folder, let_in):
            say(f"the image leaves out {left_out}")
            say(
                "Compose mounts those files; for Kubernetes, use a volume, or include one with a line such as "
                f"`!labels.txt` in {self.ignore_file}"
            )
        if not self._lacks_script():
            say(f"the job runs `{shlex.join(self.command).removeprefix('-- ')}`; deploy.command changes that")

    def _obstacle(self, let_in: set[Path]) -> str | None:
        """What would make the build or the job fail."""
        if self.base.outdated:
            return f"an older tflaunch made this project's image; delete {VENDORED}/ and {self.dockerfile}"
        if self._lacks_script():
            edit = "call a function in" if (self.folder / self.command[0]).exists() else "write"
            return f"found no training script; {edit} {self.command[0]} or name yours under deploy.command"
        found = self.dependencies
        needed = [Path(DEFAULT_NAME), *found.files_read, *found.archives]
        if hidden := [path for path in needed if path not in let_in]:
            return f"the build needs {hidden[0]}; add the line `!{hidden[0]}` to {self.ignore_file}"
        urls = [*found.links, *found.options, *(entry.requirement.url or "" for entry in found.requirements)]
        if any("ssh://" in url or "${" in url for url in urls):
            return (
                "a dependency's address needs an SSH key or a variable, which the build doesn't have; "
                "put that package's wheel in the project and list its path instead"
            )
        # The user's own base image may have any of the rest.
        if self.base.is_theirs:
            return None
        if unlisted := self._unlisted(name for name in chain(*self.system_needs.values()) if name in OPENGL + COMPILER):
            return f"add {', '.join(unlisted)} to deploy.system_packages"
        if found.declares_nothing() and (modules := missing_imports(self.folder, self.command)):
            return f"the script imports {', '.join(modules)}; list the packages that it needs in {MAIN_FILE}"
        return None

    def _unlisted(self, packages: Iterable[str]) -> list[str]:
        # Debian has added t64 to the names of some libraries.
        listed = {package.partition("=")[0].removesuffix("t64") for package in listed_in(self.folder / DEFAULT_NAME)}
        return sorted(set(packages) - listed)

    def _lacks_script(self) -> bool:
        script = self.command[0].removeprefix(f"{APP}/")
        if self.command == [USUAL_SCRIPTS[0]] and (self.folder / script).is_file():
            return only_defines(self.folder / script)
        return script.endswith(".py") and not script.startswith("/") and not (self.folder / script).exists()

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
            command=json.dumps(self.command, ensure_ascii=False),
            system_packages=", ".join(dict.fromkeys(chain(*self.system_needs.values()))),
            user=self._owner(),
            dockerfile=self.dockerfile,
        )

    def _add_image(self) -> None:
        found = self.dependencies
        if not found.files_read:
            self._add(str(MAIN_FILE), "# What the code needs. The image has the newest TensorFlow that fits these.\n")
        first, *rest = self.command
        command = [os.path.join(APP, first) if first.endswith(".py") else first, *rest]
        self._add(self.dockerfile, dockerfile(command, self.base.image, self.base.is_theirs))
        self._add(
            self.ignore_file, ignore_file(self.folder, [*found.files_read, *found.archives, *found.package_files])
        )
        for name in ("cpu.lock", "cuda.lock", "install.py", "entrypoint.py"):
            self._add(f"{VENDORED}/{name}", (TEMPLATE / name).read_bytes())
        if not any((self.folder / VENDORED).glob("tflaunch-*.whl")):
            self._add(f"{VENDORED}/{WHEEL_NAME}", own_wheel())

    def _add_manifests(self) -> None:
        spec = self.folder / DEFAULT_NAME
        known = profile_names(parse(spec.read_bytes(), str(spec)))
        given = load_spec(SpecOptions(str(spec)), {}).places

        def options(profile: str | None, **defaults: str) -> SpecOptions:
            """Their own spec may say nothing of containers, and is not ours to edit."""
            settings = {f"deploy.{key.replace('_', '.', 1)}": value for key, value in defaults.items()}
            unsaid = tuple(f"{key}={value}" for key, value in settings.items() if key not in given)
            return SpecOptions(str(spec), profile if profile in known else None, None, unsaid)

        image = f"{self.name}:latest"
        local = {"compose_build": self.dockerfile, "compose_code": ".", "compose_code_owner": self._owner()}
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
