"""A project's dependencies, whichever files they came from."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from tflaunch.protocol.errors import SpecError

# What markers see, whichever machine `init` runs on.
LINUX = {"os_name": "posix", "sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}
PYTHON_UNTIL_CHOSEN = "3.11"


class Entry(Struct, frozen=True):
    """One requirement, where it was written, and pip's options for it, such as its hashes."""

    requirement: Requirement
    place: str
    options: str = ""

    @property
    def name(self) -> str:
        return canonicalize_name(self.requirement.name)

    @property
    def is_from_requirements_file(self) -> bool:
        return self.place.rpartition(":")[2].isdigit()

    def applies(self, python: str = PYTHON_UNTIL_CHOSEN) -> bool:
        versions = {"python_version": python, "python_full_version": f"{python}.99"}
        return not self.requirement.marker or self.requirement.marker.evaluate(LINUX | versions)

    def __str__(self) -> str:
        return f"{self.requirement} ({self.place})"


class Dependencies(Struct):
    """Every Path but `root` is relative to it."""

    root: Path
    requirements: list[Entry] = []
    constraints: list[Entry] = []
    # What uv or Poetry take from a place that pip doesn't know of.
    from_elsewhere: list[Entry] = []
    # Links that don't say which package they hold, and options such as --index-url, as written.
    links: list[str] = []
    options: list[str] = []
    # Wheels and folders of them, which pip reads from the project.
    archives: list[Path] = []
    # The project's own packages, as pip names them, each with whether its dependencies are among `requirements`.
    packages: dict[str, bool] = {}
    package_names: set[str] = set()
    # What their builds read besides code.
    package_files: list[Path] = []
    # [project.scripts] and its like: a command's name and its `module:function`.
    commands: dict[str, str] = {}
    python: SpecifierSet = SpecifierSet()
    # The files of those that compile an extension.
    compiled: list[str] = []
    files_read: list[Path] = []
    notices: list[str] = []

    def declares_nothing(self) -> bool:
        return not (self.requirements or self.links or False in self.packages.values())

    def locate(self, path: str | Path, place: str) -> Path:
        relative = Path(os.path.relpath((self.root / path).resolve(), self.root.resolve()))
        if relative.parts[:1] == ("..",):
            raise SpecError(
                f"{place}: {path} is outside the project, where a build cannot read it",
                "move it into the project, or name a version instead, as `pip list --format=freeze` does",
            )
        if not (self.root / relative).exists():
            raise SpecError(
                f"{place}: cannot find {path}",
                f"correct the path; if only the build misses it, add the line `!{relative}` to .dockerignore",
            )
        return relative

    def read(self, path: Path) -> str:
        self.locate(path, str(path))
        self.files_read.append(path)
        try:
            data = (self.root / path).read_bytes()
        except OSError as error:
            raise SpecError(f"cannot read {path}: {error.strerror}") from None
        # PowerShell's `pip freeze > requirements.txt` writes UTF-16.
        return data.decode(json.detect_encoding(data), errors="replace")

    def named(self, names: Iterable[str], python: str = PYTHON_UNTIL_CHOSEN) -> list[Entry]:
        """The requirements and constraints on these packages that hold for that Python."""
        wanted = set(names)
        entries = (*self.requirements, *self.constraints)
        return [entry for entry in entries if entry.name in wanted and entry.applies(python)]


def parse_entry(text: str, place: str, options: str = "") -> Entry:
    try:
        return Entry(Requirement(text), place, options)
    except InvalidRequirement:
        raise SpecError(f"{place}: {text[:80]!r} is not a requirement", "write it like `pandas==2.2.3`") from None
