"""The files that a project's image is built with, whether or not `init` has written them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from tflaunch.protocol.project import APP, VENDORED
from tflaunch.render.header import HEADER
from tflaunch.render.system_packages import listed_in
from tflaunch.scaffold.base_image import settle_base
from tflaunch.scaffold.build_context import has_other_builds, ignore_file, read_by_build
from tflaunch.scaffold.declared import check_not_for_conda, find_declared
from tflaunch.scaffold.dockerfile import PROJECT, dockerfile
from tflaunch.scaffold.system_needs import COMPILER, OPENGL, system_needs
from tflaunch.scaffold.wheel import TEMPLATE, WHEEL_NAME, own_wheel
from tflaunch.spec.load import DEFAULT_NAME

COMPOSE_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
# What `docker build .` and `podman build .` look for.
DOCKERFILE_NAMES = ("Dockerfile", "dockerfile", "Containerfile")


class ImageFiles:
    """Their names keep clear of the project's own Docker builds."""

    def __init__(self, folder: Path, base: str | None = None) -> None:
        self.folder = folder
        has_dockerfile = any(self.is_theirs(name, VENDORED) for name in DOCKERFILE_NAMES)
        self.dockerfile = "tflaunch.Dockerfile" if has_dockerfile else "Dockerfile"
        self.has_other_compose = any(self.is_theirs(name, HEADER) for name in COMPOSE_NAMES)
        # Every build in this folder reads .dockerignore, unless there is one named after its Dockerfile.
        named = f"{self.dockerfile}.dockerignore"
        shared = has_dockerfile or self.has_other_compose or self.is_theirs(".dockerignore", VENDORED)
        is_new = not (folder / ".dockerignore").exists()
        is_named = shared or (folder / named).exists() or (is_new and has_other_builds(folder))
        self.ignore_file = named if is_named else ".dockerignore"
        self.declared = find_declared(folder)
        self.base = settle_base(self.declared, base, folder / self.dockerfile)
        if not self.base.is_theirs:
            check_not_for_conda(self.declared)
        self.system_needs = system_needs(self.declared)

    def is_theirs(self, name: str, mark: str) -> bool:
        path = self.folder / name
        return os.path.lexists(path) and not (path.is_file() and mark.encode() in path.read_bytes())

    def dockerfile_text(self, command: Sequence[str]) -> str:
        first, *rest = command
        command = [os.path.join(APP, first) if first.endswith(".py") else first, *rest]
        layout = PROJECT | {"name": self.dockerfile, "ignore_file": self.ignore_file}
        return dockerfile(command, self.base.image, self.base.is_theirs, layout)

    def ignore_text(self) -> str:
        own = map(Path, (self.dockerfile, self.ignore_file))
        return ignore_file(self.folder, [*own, *self.needed(), *read_by_build(self.declared)])

    def vendored(self) -> dict[str, bytes]:
        """What belongs in VENDORED. A wheel that is there stands for this tflaunch's."""
        files = {name: (TEMPLATE / name).read_bytes() for name in ("launcher.lock", "install.py", "entrypoint.py")}
        if not any((self.folder / VENDORED).glob("tflaunch-*.whl")):
            files[WHEEL_NAME] = own_wheel()
        return {f"{VENDORED}/{name}": content for name, content in files.items()}

    def needed(self) -> list[Path]:
        return [path for path in (*self.declared.texts, *self.declared.local) if path != Path()]

    def unlisted(self, packages: Iterable[str]) -> list[str]:
        # Debian has added t64 to the names of some libraries.
        listed = {package.partition("=")[0].removesuffix("t64") for package in listed_in(self.folder / DEFAULT_NAME)}
        return sorted(set(packages) - listed)

    def obstacle(self, let_in: set[Path], ignored_by: str) -> str | None:
        """What would make the build or the job fail."""
        wanted = [path for path in (Path(DEFAULT_NAME), *self.needed()) if (self.folder / path).exists()]
        if hidden := [path for path in wanted if path not in let_in]:
            return f"the build needs {hidden[0]}; add the line `!{hidden[0]}` to {ignored_by}"
        if self.declared.mentions(r"ssh://|://[^\s/]*\$\{(?!PROJECT_ROOT)"):
            return (
                "a dependency's address needs an SSH key or a variable, which the build doesn't have; "
                "put that package's wheel in the project and list its path instead"
            )
        # The user's own base image may have any of the rest.
        if self.base.is_theirs:
            return None
        if unlisted := self.unlisted(name for name in chain(*self.system_needs.values()) if name in OPENGL + COMPILER):
            return f"add {', '.join(unlisted)} to deploy.system_packages"
        return None
