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
from tflaunch.protocol.project import APP, VENDORED
from tflaunch.render.header import HEADER
from tflaunch.render.manifest import render
from tflaunch.render.system_packages import listed_in
from tflaunch.render.workload import Workload
from tflaunch.scaffold.base_image import settle_base
from tflaunch.scaffold.build_context import (
    describe_left_out,
    files_let_in,
    has_other_builds,
    ignore_file,
    read_by_build,
)
from tflaunch.scaffold.declared import check_not_for_conda, find_declared
from tflaunch.scaffold.dockerfile import PROJECT, dockerfile
from tflaunch.scaffold.extras import table
from tflaunch.scaffold.requirement_files import MAIN_FILE
from tflaunch.scaffold.script import USUAL_SCRIPTS, find_command, only_defines
from tflaunch.scaffold.system_needs import COMPILER, OPENGL, system_needs
from tflaunch.scaffold.wheel import TEMPLATE, WHEEL_NAME, own_wheel
from tflaunch.spec.document import parse
from tflaunch.spec.layers import profile_names
from tflaunch.spec.load import DEFAULT_NAME, SpecOptions, load_spec

COMPOSE_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
# What `docker build .` and `podman build .` look for.
DOCKERFILE_NAMES = ("Dockerfile", "dockerfile", "Containerfile")


class Project:
    """Reads the project when it is made, so that a fault in it stops `init` before anything is written."""

    def __init__(self, folder: Path, base: str | None = None) -> None:
        self.folder = folder
        plain = re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower())
        self.name = plain.lstrip("-0123456789")[:50].rstrip("-") or "train"
        has_dockerfile = any(self._is_theirs(name, VENDORED) for name in DOCKERFILE_NAMES)
        self.dockerfile = "tflaunch.Dockerfile" if has_dockerfile else "Dockerfile"
        # A new compose.yaml would silently take the place of their docker-compose.yml.
        has_compose = any(self._is_theirs(name, HEADER) for name in COMPOSE_NAMES)
        # Every build in this folder reads .dockerignore, unless there is one named after its Dockerfile.
        shared = has_dockerfile or has_compose or self._is_theirs(".dockerignore", VENDORED)
        is_new = not (folder / ".dockerignore").exists()
        own_file = shared or (is_new and has_other_builds(folder))
        self.ignore_file = f"{self.dockerfile}.dockerignore" if own_file else ".dockerignore"
        self.compose = "compose.tflaunch" if has_compose else "compose"
        spec = folder / DEFAULT_NAME
        given = Workload(load_spec(SpecOptions(str(spec)), {}), folder).command if spec.exists() else []
        self.declared = find_declared(folder)
        self.base = settle_base(self.declared, base, folder / self.dockerfile)
        if not self.base.is_theirs:
            check_not_for_conda(self.declared)
        self.command = given or find_command(folder, self.declared.commands) or [USUAL_SCRIPTS[0]]
        self.system_needs = system_needs(self.declared)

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
        if files := ", ".join(map(str, self.declared.texts)):
            say(f"each build reads the dependencies from {files}")
        kept = ", and keeps its Python, TensorFlow and CUDA" if self.base.is_theirs else ""
        for notice in (f"the image starts from {self.base.image}{kept}", *self.declared.notices):
            say(notice)
        if self._leaves_packages_to_setuptools():
            say(
                "setuptools will take k8s/ and outputs/ for packages when you run `pip install -e .` here; "
                "name yours under [tool.setuptools] in pyproject.toml. The image's build is not affected"
            )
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

    def _leaves_packages_to_setuptools(self) -> bool:
        found = self.declared
        backend = table(found.pyproject, "build-system").get("build-backend", "setuptools")
        is_installed = "build-system" in found.pyproject or found.commands
        says_where = table(found.pyproject, "tool", "setuptools") or (self.folder / "src").is_dir() or found.is_dynamic
        return bool(is_installed and "setuptools" in backend and not says_where)

    def _obstacle(self, let_in: set[Path]) -> str | None:
        """What would make the build or the job fail."""
        if self.base.outdated:
            return f"an older tflaunch made this project's image; delete {VENDORED}/ and {self.dockerfile}"
        if self._lacks_script():
            edit = "call a function in" if (self.folder / self.command[0]).exists() else "write"
            return f"found no training script; {edit} {self.command[0]} or name yours under deploy.command"
        if hidden := [path for path in (Path(DEFAULT_NAME), *self._needed()) if path not in let_in]:
            return f"the build needs {hidden[0]}; add the line `!{hidden[0]}` to {self.ignore_file}"
        if self.declared.mentions(r"ssh://|://[^\s/]*\$\{(?!PROJECT_ROOT)"):
            return (
                "a dependency's address needs an SSH key or a variable, which the build doesn't have; "
                "put that package's wheel in the project and list its path instead"
            )
        # The user's own base image may have any of the rest.
        if self.base.is_theirs:
            return None
        if unlisted := self._unlisted(name for name in chain(*self.system_needs.values()) if name in OPENGL + COMPILER):
            return f"add {', '.join(unlisted)} to deploy.system_packages"
        return None

    def _needed(self) -> list[Path]:
        return [path for path in (*self.declared.texts, *self.declared.local) if path != Path()]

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
        if not self.declared.texts:
            self._add(str(MAIN_FILE), "# What the code needs. The image has the newest TensorFlow that fits these.\n")
        first, *rest = self.command
        command = [os.path.join(APP, first) if first.endswith(".py") else first, *rest]
        layout = PROJECT | {"name": self.dockerfile, "ignore_file": self.ignore_file}
        self._add(self.dockerfile, dockerfile(command, self.base.image, self.base.is_theirs, layout))
        self._add(
            self.ignore_file,
            ignore_file(self.folder, [Path(self.dockerfile), *self._needed(), *read_by_build(self.declared)]),
        )
        for name in ("launcher.lock", "install.py", "entrypoint.py"):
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
            text, notices = render(target, load_spec(options, {}), options, self.folder / name)
        except SpecError as error:
            say(f"left out {self.folder / name}: {error}")
            return False
        self._add(name, text)
        for notice in notices:
            say(notice)
        return True
