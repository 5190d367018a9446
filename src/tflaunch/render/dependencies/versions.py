"""The newest TensorFlow that a project allows, and a Python that it has wheels for."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from importlib import metadata

from msgspec import Struct
from packaging.specifiers import SpecifierSet
from packaging.version import VERSION_PATTERN, Version

from tflaunch.protocol.errors import SpecError
from tflaunch.render.dependencies.model import PYTHON_UNTIL_CHOSEN, Dependencies, Entry, parse_entry

# Each of these installs the package `tensorflow`, so an image can hold only one.
BUILDS = (
    *("tensorflow", "tensorflow-cpu", "tensorflow-gpu", "tensorflow-intel", "tensorflow-macos"),
    *("tf-nightly", "tf-nightly-cpu"),
)
# These work only with the TensorFlow of their own minor version.
COMPANIONS = ("tf-keras", "tensorflow-text", "tf-models-official")
# These have no release for the newest TensorFlow or Python: the ones that they serve.
LAGGING = {
    "tf-models-official": ("<2.21", ""),
    "tensorflow-addons": ("<2.16", "<3.12"),
    "tensorflow-io": ("", "<3.13"),
    "tensorflow-io-gcs-filesystem": ("", "<3.13"),
}
# In order of preference: Debian's own builds of Python come first.
BASES = {
    "3.13": "debian:trixie-slim",
    "3.11": "debian:bookworm-slim",
    "3.12": "python:3.12-slim-trixie",
    "3.10": "python:3.10-slim-trixie",
}
OTHER_IMAGE = (
    "run `tflaunch init --base IMAGE` with an image that has this TensorFlow or its CUDA, and Python 3.10 or later; "
    "`tflaunch run --image IMAGE` needs no build, and takes Python 3.8 too"
)


class Series(Struct, frozen=True):
    """What the wheels of one minor version need. `init` works offline, so it cannot ask the index."""

    patches: int
    python: str
    keras: str
    numpy: str
    protobuf: str


SERIES = {
    "2.22": Series(1, "", ">=3.12", ">=1.26", ">=6.31.1,<8"),
    "2.21": Series(1, "<3.14", ">=3.12", ">=1.26", ">=6.31.1,<8"),
    "2.20": Series(1, "<3.14", ">=3.10", ">=1.26", ">=5.28"),
    "2.19": Series(2, "<3.13", ">=3.5", ">=1.26,<2.2", ">=3.20.3,<6"),
    "2.18": Series(2, "<3.13", ">=3.5", ">=1.26,<2.1", ">=3.20.3,<6"),
    "2.17": Series(2, "<3.13", ">=3.2", ">=1.23.5,<2", ">=3.20.3,<5"),
    "2.16": Series(3, "<3.13", ">=3", ">=1.23.5,<2", ">=3.20.3,<5"),
    "2.15": Series(2, "<3.12", "==2.15.*", ">=1.23.5,<2", ">=3.20.3,<5"),
}
# 2.16.0 was never released.
RELEASES = [Version(f"{minor}.{patch}") for minor, series in SERIES.items() for patch in range(series.patches)]
RELEASES.remove(Version("2.16.0"))
# The releases that have wheels for each Python.
NUMPY_FOR = {"3.10": "<2.3", "3.11": "<2.5", "3.12": ">=1.26", "3.13": ">=2.1"}
KERAS_FOR = {"3.10": "<3.13"}
DECIDING = (*BUILDS, *COMPANIONS, "keras", "numpy", "protobuf")


class Choice(Struct, frozen=True):
    tensorflow: Version
    python: str


def choose(found: Dependencies, pythons: Sequence[str] = tuple(BASES)) -> Choice:
    """With the first of these Pythons that fits."""
    for entry in (entry for python in pythons for entry in found.named(BUILDS, python)):
        if entry.requirement.url or "nightly" in entry.name:
            raise SpecError(f"{entry} is not a release of TensorFlow", OTHER_IMAGE)
    if choice := _first_fit(found, pythons):
        check_no_conflict(found, choice.python)
        return choice
    if other := _first_fit(found, tuple(BASES)):
        raise SpecError(
            f"TensorFlow {other.tensorflow} and the project's other versions don't fit the Python {pythons[0]} of "
            "the Dockerfile's base image",
            f"change its first ARG line to `ARG BASE={BASES[other.python]}`",
        )
    check_tensorflow(
        found, f">={min(RELEASES)}", f"tflaunch's own images start at TensorFlow {min(RELEASES)}", OTHER_IMAGE
    )
    pins = [str(entry) for entry in found.named(DECIDING) if entry.requirement.specifier]
    pins += [*map(str, found.named(LAGGING))]
    pins += [f"Python {found.python}"] * bool(found.python)
    raise SpecError(
        f"no TensorFlow from {min(RELEASES)} on, with Python 3.10 to 3.13, fits {', '.join(dict.fromkeys(pins))}",
        f"loosen these, or {OTHER_IMAGE}",
    )


def launcher_requirements() -> list[Entry]:
    lines = [line for line in metadata.requires("tflaunch") or () if "extra ==" not in line]
    # A job never uses Docker's client, so any version will do, such as the one that MLflow brought to a project.
    entries = [parse_entry(re.sub(r"^docker>.*", "docker", line), "tflaunch") for line in lines]
    return [entry for entry in entries if entry.name not in BUILDS]


def check_no_conflict(found: Dependencies, python: str = PYTHON_UNTIL_CHOSEN) -> None:
    for name, count in Counter(entry.name for entry in (*found.requirements, *found.constraints)).items():
        if count > 1 and not allows(entries := found.named([name], python), ">=0"):
            raise SpecError(f"no version fits {' and '.join(dict.fromkeys(map(str, entries)))}", "change one of them")
    for ours in (entry for entry in launcher_requirements() if entry.applies(python)):
        for theirs in found.named([ours.name], python):
            if not allows([theirs], f">=0,{ours.requirement.specifier}"):
                raise SpecError(
                    f"{theirs} conflicts with tflaunch, which needs {ours.requirement} in the same image",
                    f"change it to {ours.requirement}, or remove it",
                )


def check_tensorflow(found: Dependencies, needed: str, reason: str, fix: str) -> None:
    if not allows(builds := found.named(BUILDS), needed):
        raise SpecError(f"{reason}, and the project asks for {', '.join(map(str, builds))}", fix)


def _first_fit(found: Dependencies, pythons: Sequence[str]) -> Choice | None:
    # A Python for which every line on TensorFlow is switched off by its marker is not one that the project meant.
    for python in sorted(pythons, key=lambda python: not found.named(BUILDS, python)):
        asked = _versions_in([entry.requirement.specifier for entry in found.named(BUILDS, python)])
        later = sorted(version for version in asked if version > max(RELEASES))
        posts = [version for version in asked if version.is_postrelease and Version(version.base_version) in RELEASES]
        for release in (*sorted(RELEASES, reverse=True), *posts, *later):
            if _fits(found, release, python):
                return Choice(release, python)
    return None


def _fits(found: Dependencies, release: Version, python: str) -> bool:
    minor = f"{release.major}.{release.minor}"
    series = SERIES.get(minor, next(iter(SERIES.values())))
    needs = {"keras": f"{series.keras},{KERAS_FOR.get(python, '')}", "protobuf": series.protobuf}
    needs |= {"numpy": f"{series.numpy},{NUMPY_FOR.get(python, '')}"} | dict.fromkeys(COMPANIONS, f"=={minor}.*")
    # Where the project has settled on a TensorFlow itself, such a package evidently serves it well enough.
    pinned = any(
        bound.operator == "==" for entry in found.named(BUILDS, python) for bound in entry.requirement.specifier
    )
    limits = [LAGGING[entry.name] for entry in found.named(LAGGING, python)]
    return (
        all(entry.requirement.specifier.contains(release, prereleases=True) for entry in found.named(BUILDS, python))
        and _overlap([found.python, SpecifierSet(f"=={python}.*,{series.python}")])
        and all((pinned or release in SpecifierSet(upto)) and python in SpecifierSet(on) for upto, on in limits)
        and all(allows(found.named([name], python), needed) for name, needed in needs.items())
    )


def allows(entries: Sequence[Entry], needed: str) -> bool:
    return _overlap([SpecifierSet(needed), *(entry.requirement.specifier for entry in entries)])


def _overlap(ranges: Sequence[SpecifierSet]) -> bool:
    """Where ranges share any version, they share one of their bounds or a version just above it."""
    bounds = _versions_in(ranges)
    above = [Version(f"{bound.base_version}.0.0.0.1") for bound in bounds]
    return any(all(each.contains(version, prereleases=True) for each in ranges) for version in (*bounds, *above))


def _versions_in(ranges: Sequence[SpecifierSet]) -> list[Version]:
    texts = (bound.version.removesuffix(".*") for each in ranges for bound in each)
    return [Version(text) for text in texts if re.fullmatch(VERSION_PATTERN, text, re.VERBOSE | re.IGNORECASE)]
