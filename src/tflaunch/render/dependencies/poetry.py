"""[tool.poetry], turned into the keys of [project]."""

from __future__ import annotations

import re
from itertools import chain
from typing import Any

import msgspec
from msgspec import Struct
from packaging.specifiers import SpecifierSet
from packaging.utils import NormalizedName, canonicalize_name
from packaging.version import Version

MINOR = r"\d+\.\d+"


class Dependency(Struct):
    version: str = "*"
    extras: list[str] = []
    optional: bool = False
    python: str = ""
    platform: str = ""
    markers: str = ""
    git: str = ""
    rev: str = ""
    tag: str = ""
    branch: str = ""
    subdirectory: str = ""
    url: str = ""
    path: str = ""
    source: str = "pypi"


class Group(Struct):
    dependencies: dict[str, str | Dependency | list[Dependency]] = {}

    def listed(self) -> list[tuple[NormalizedName, Dependency]]:
        return [
            (canonicalize_name(name), Dependency(each) if isinstance(each, str) else each)
            for name, value in self.dependencies.items()
            for each in (value if isinstance(value, list) else [value])
        ]


class Poetry(Group, rename="kebab"):
    name: str = ""
    group: dict[str, Group] = {}
    extras: dict[str, list[str]] = {}
    scripts: dict[str, Any] = {}
    package_mode: bool = True


def as_project(table: Any) -> dict[str, Any]:
    poetry = msgspec.convert(table, Poetry)
    listed, groups = poetry.listed(), {name: group.listed() for name, group in poetry.group.items()}
    packages = [(name, each) for name, each in listed if name != "python"]
    return {
        "name": poetry.name,
        "requires-python": ",".join(_specifier(each.version) for name, each in listed if name == "python"),
        "dependencies": [_requirement(name, each) for name, each in packages if not each.optional],
        "optional-dependencies": {
            extra: [_requirement(name, each) for name, each in packages if name in map(canonicalize_name, names)]
            for extra, names in poetry.extras.items()
        },
        "groups": {group: [_requirement(name, each) for name, each in entries] for group, entries in groups.items()},
        "scripts": {name: target for name, target in poetry.scripts.items() if isinstance(target, str)},
        "installable": poetry.package_mode,
        "from-elsewhere": [
            name for name, each in chain(packages, *groups.values()) if each.path or each.source.lower() != "pypi"
        ],
    }


def _requirement(name: str, wanted: Dependency) -> str:
    url = wanted.url
    if wanted.git:
        url = "@".join(filter(None, [f"git+{wanted.git}", wanted.rev or wanted.tag or wanted.branch]))
        url += f"#subdirectory={wanted.subdirectory}" * bool(wanted.subdirectory)
    # To Poetry, "3.11" is any 3.11, and not only 3.11.0.
    markers = [
        f'python{"" if re.fullmatch(MINOR, bound.version) else "_full"}_version {bound.operator} "{bound.version}"'
        for bound in SpecifierSet(_specifier(wanted.python))
    ]
    markers += [f'sys_platform == "{wanted.platform}"'] * bool(wanted.platform)
    markers += [f"({wanted.markers})"] * bool(wanted.markers)
    text = f"{name}[{','.join(wanted.extras)}]{f' @ {url}' if url else _specifier(wanted.version)}"
    return f"{text} ; {' and '.join(markers)}" if markers else text


def _specifier(constraint: str) -> str:
    """pip has no `or`, so of several alternatives this keeps the last, which is the newest by custom."""
    bounds = []
    for sign, version in re.findall(r"([\^~<>=!]*)\s*([\w.*+-]+)", constraint.rpartition("|")[2]):
        if sign in ("^", "~"):
            numbers = Version(version).release
            first_not_zero = next((index for index, number in enumerate(numbers) if number), len(numbers) - 1)
            kept = numbers[: first_not_zero + 1 if sign == "^" else 2]
            bounds.append(f">={version},<{'.'.join(map(str, [*kept[:-1], kept[-1] + 1]))}")
        elif version != "*":
            bounds.append(f"{'==' if sign in ('', '=') else sign}{version}")
    return ",".join(bounds)
