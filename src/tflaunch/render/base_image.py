"""The image that a project's Dockerfile starts from: a Debian whose Python fits the project, or the user's own."""

from __future__ import annotations

import re
from pathlib import Path

from msgspec import Struct

from tflaunch.protocol.errors import SpecError, UsageError
from tflaunch.render.dependencies.model import Dependencies
from tflaunch.render.dependencies.unread_pins import check_no_unread_pin
from tflaunch.render.dependencies.versions import BASES, BUILDS, check_no_conflict, check_tensorflow, choose
from tflaunch.render.dockerfile import VENDORED
from tflaunch.render.wheel import TEMPLATE
from tflaunch.spec.deploy_kinds import IMAGE
from tflaunch.spec.document import Node
from tflaunch.spec.kinds import Refused

# Well-known images whose tags show a Python before 3.10. For any other, the build checks.
OLD_PYTHON = re.compile(
    r"tensorflow/tensorflow:(1\.|2\.(\d|1[0-3])\.)|nvidia/tensorflow:(1\d\.|2[0-2]\.|23\.0[1-4])"
    r"|(^|/)python:3\.\d\b|nvidia/cuda:.*ubuntu(18|20)\.04"
)


class Base(Struct, frozen=True):
    image: str
    is_theirs: bool
    notices: list[str]
    # The files of an earlier `init` are kept, and cannot build what this one describes.
    outdated: bool


def settle_base(found: Dependencies, asked: str | None, dockerfile: Path) -> Base:
    text = dockerfile.read_text(errors="replace") if dockerfile.is_file() else ""
    installer = found.root / VENDORED / "install.py"
    other_installer = installer.is_file() and installer.read_bytes() != (TEMPLATE / "install.py").read_bytes()
    outdated = "AS lists" not in text if text else other_installer
    kept = next(iter(re.findall(r"(?m)^ARG BASE=(\S+)", text)), None)
    kept_theirs = kept if "install.py base" in text else None
    if asked and text and asked != kept_theirs:
        raise UsageError(f"{dockerfile} was not written for --base {asked}, and `init` never overwrites", "delete it")
    if theirs := asked or kept_theirs:
        _check_own_base(found, theirs)
        notice = f"the image keeps the Python, TensorFlow and CUDA of {theirs}; its Python must be 3.10 or later"
        return Base(theirs, True, [notice], outdated)
    pythons = [python for python, image in BASES.items() if image == kept and not outdated]
    choice = choose(found, pythons or _pythons_by_preference(found.root))
    check_no_unread_pin(found, choice)
    notices = [] if outdated else [f"the image has TensorFlow {choice.tensorflow} on Python {choice.python}"]
    others = [entry for entry in found.named(BUILDS, choice.python) if entry.name != "tensorflow"]
    notices += [f"for {entry} it has the package `tensorflow`, which runs with and without GPUs" for entry in others]
    return Base(BASES[choice.python], False, notices, outdated)


def _check_own_base(found: Dependencies, image: str) -> None:
    try:
        IMAGE.read(Node(image, "--base", quoted=True))
    except Refused:
        raise UsageError(f"--base: found {image!r}; allowed: {IMAGE.allowed}") from None
    if OLD_PYTHON.search(image):
        raise SpecError(
            f"--base: {image} has a Python before 3.10, which tflaunch's launcher needs",
            f"use it unchanged with `tflaunch run --image {image}`, or choose a base with Python 3.10, such as "
            "nvidia/cuda:11.8.0-cudnn8-runtime-ubuntu22.04, on which the build installs the project's TensorFlow",
        )
    check_tensorflow(found, ">=2.10", "tflaunch needs TensorFlow 2.10 or later", "pin a later one")
    if tag := re.search(r"(^|/)tensorflow/tensorflow:(\d+\.\d+\.\d+)(-|@|$)", image):
        check_tensorflow(
            found, f"=={tag[2]}.*", f"--base: {image} has TensorFlow {tag[2]}", "change the pin or the tag"
        )
    check_no_conflict(found)


def _pythons_by_preference(root: Path) -> list[str]:
    """The nearest to the project's own Python comes first, as its pins have wheels for that one."""
    for name in (".python-version", ".venv/pyvenv.cfg", "venv/pyvenv.cfg"):
        text = (root / name).read_text(errors="replace") if (root / name).is_file() else ""
        if own := re.search(r"(?m)^(?:version\w* = )?3\.(\d+)", text):
            minor = int(own[1])
            return sorted(BASES, key=lambda python: abs(int(python[2:]) - minor))
    return list(BASES)
