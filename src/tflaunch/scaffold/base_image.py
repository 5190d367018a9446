"""The image that a project's Dockerfile starts from: one whose Python fits the project, or the user's own."""

from __future__ import annotations

import re
from pathlib import Path

from msgspec import Struct
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from tflaunch.protocol.errors import SpecError, UsageError
from tflaunch.protocol.project import VENDORED
from tflaunch.scaffold.declared import PIPFILE, Declared
from tflaunch.scaffold.extras import table
from tflaunch.scaffold.wheel import TEMPLATE
from tflaunch.spec.deploy_kinds import IMAGE
from tflaunch.spec.document import Node
from tflaunch.spec.kinds import Refused

# Debian adds fixes to its Python without changing the number.
DEBIAN = {"3.13.5": "debian:trixie-slim", "3.11.2": "debian:bookworm-slim"}
MINORS = (13, 11, 12, 10, 14, 9, 8)
# Old releases have no wheels for Python 3.13, and nearly all have them for 3.11.
OLD_PIN = r"""(?ix) (?<![\w-])
    ( tensorflow(-[cg]pu|-intel|-macos)?(\[[^]]*\])? \W*? (>=?[\d. ]+,\s*)? (==|~=?|<=?|")\s* 2\.(1?\d\b|20(?<=<2\.20))
    | numpy \W*? (>=?[\d. ]+,\s*)? (==|~=?|<=?|["^])\s* (1\.|2\.0|2\b(?!\.))
    | keras \W*? (==\s*2|<\s*3\b(?!\.[1-9])) )"""


class Base(Struct, frozen=True):
    image: str
    is_theirs: bool
    # The files of an earlier `init` are kept, and cannot build what this one describes.
    outdated: bool


def settle_base(found: Declared, asked: str | None, dockerfile: Path) -> Base:
    text = dockerfile.read_text(errors="replace") if dockerfile.is_file() else ""
    installer = found.root / VENDORED / "install.py"
    other_installer = installer.is_file() and installer.read_bytes() != (TEMPLATE / "install.py").read_bytes()
    outdated = other_installer or bool(text and "AS declared" not in text)
    kept = next(iter(re.findall(r"(?m)^ARG BASE=(\S+)", text)), None)
    kept_theirs = kept if "AS tini" in text else None
    if asked and text and asked != kept_theirs:
        raise UsageError(f"{dockerfile} was not written for --base {asked}, and `init` never overwrites", "delete it")
    if theirs := asked or kept_theirs:
        try:
            IMAGE.read(Node(theirs, "--base", quoted=True))
        except Refused:
            raise UsageError(f"--base: found {theirs!r}; allowed: {IMAGE.allowed}") from None
        return Base(theirs, True, outdated)
    return Base(kept or next(iter(bases_for(found).values())), False, outdated)


def allowed_pythons(found: Declared) -> SpecifierSet:
    stated = table(found.pyproject, "project").get("requires-python")
    if not stated:
        poetry = str(table(found.pyproject, "tool", "poetry", "dependencies").get("python", "")).rpartition("|")[2]
        stated = re.sub(r"^(\d+\.\d+)$", r"==\1.*", re.sub(r"^~(\d+\.\d+)$", r"\1", poetry.strip()))
        stated = re.sub(r"^(?=\d)", "==", re.sub(r"~(?=\d)", "~=", stated.replace("^", ">=")))
    try:
        return SpecifierSet(re.sub(r"(?<=[\d*]) +(?=[<>!=~])", ",", stated))
    except (InvalidSpecifier, TypeError):
        raise SpecError(
            f"pyproject.toml: {stated!r} is not a range of Python versions", "write it like >=3.10"
        ) from None


def bases_for(found: Declared) -> dict[str, str]:
    """The Pythons that the project allows, with an image for each. The likeliest to have its wheels comes first."""
    allowed, bases = allowed_pythons(found), {}
    exact = [f"{bound.version}.0".split(".")[:3] for bound in allowed if re.fullmatch(r"==[\d.]+", str(bound))]
    for minor in _minors_by_preference(found):
        images = DEBIAN | {f"3.{minor}.99": f"python:3.{minor}-slim{'-trixie' if minor > 8 else ''}"}
        images |= {version: f"python:{version}-slim" for version in map(".".join, exact)}
        fitting = (images[version] for version in images if version.startswith(f"3.{minor}.") and version in allowed)
        if image := next(fitting, None):
            bases[f"3.{minor}"] = image
    if not bases:
        raise SpecError(f"the project asks for Python {allowed}", "allow one from 3.8 to 3.14, or use `init --base`")
    return bases


def _minors_by_preference(found: Declared) -> list[int]:
    files = [found.root / name for name in (".python-version", ".venv/pyvenv.cfg", "venv/pyvenv.cfg")]
    texts = [*(path.read_text(errors="replace") for path in files if path.is_file()), found.texts.get(PIPFILE, "")]
    stated = re.search(r'(?m)(?:^|^version\w* = |"python\w*_version": ")3\.(\d+)', "\n".join(texts))
    own = int(stated[1]) if stated else 11 if found.mentions(OLD_PIN) else MINORS[0]
    lock = found.texts[found.lock] if found.lock else ""
    with_wheels = set(map(int, re.findall(r"tensorflow(?:_cpu)?-[\w.]+-cp3(\d+)-cp3\d+-manylinux", lock)))
    return sorted(MINORS, key=lambda minor: (minor not in with_wheels, abs(minor - own)))
