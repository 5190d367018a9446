"""Which of a project's optional dependencies the image gets: those for training, and those for its tests."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from tflaunch.protocol.errors import SpecError
from tflaunch.scaffold.requirement_files import is_for_training, rank, words_of

# Each of these installs the package `tensorflow`, so an image can hold only one.
BUILDS = ("tensorflow", "tensorflow-cpu", "tensorflow-gpu", "tensorflow-intel", "tensorflow-macos", "tf-nightly")
TESTS = {"test", "tests", "testing"}


def table(document: Any, *keys: str) -> dict[str, Any]:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def extras_in(pyproject: dict[str, Any]) -> dict[str, Any]:
    return table(pyproject, "tool", "poetry", "extras") | table(pyproject, "project", "optional-dependencies")


def groups_in(pyproject: dict[str, Any]) -> dict[str, Any]:
    poetry = table(pyproject, "tool", "poetry")
    older = table(pyproject, "tool", "uv").get("dev-dependencies") or poetry.get("dev-dependencies")
    groups = ({"dev": older} if older else {}) | table(pyproject, "tool", "pdm", "dev-dependencies")
    groups |= {name: table(group, "dependencies") for name, group in table(poetry, "group").items()}
    return groups | table(pyproject, "dependency-groups")


def names_in(requirements: Any) -> set[str]:
    """The packages in a list of requirements, or in a table that has them as its keys."""
    lines = (line for line in requirements if isinstance(line, str)) if isinstance(requirements, list | dict) else ()
    return {re.split(r"[^\w.-]", line.strip())[0].lower().replace("_", "-") for line in lines}


def for_training(optional: Mapping[str, set[str]], required: set[str]) -> list[str]:
    """`train`, and the one that has TensorFlow if nothing else does."""
    taken = [name for name in optional if name in ("train", "training")]
    if required.union(*map(optional.__getitem__, taken)).intersection(BUILDS):
        return taken
    order = {name: (not is_for_training(name), rank(name)) for name in optional if optional[name].intersection(BUILDS)}
    best = [name for name in order if order[name] == min(order.values())]
    # One that holds all of another, as `all` does, is not a rival to it.
    rivals = [name for name in best if not any(optional[other] < optional[name] for other in best)]
    if rivals[1:]:
        raise SpecError(
            f"cannot tell which of the optional dependencies [{', '.join(rivals)}] has the TensorFlow to install",
            f"name it in devices.yaml, as in `deploy: {{extras: [{rivals[0]}]}}`",
        )
    return taken + rivals


def for_tests(optional: Mapping[str, set[str]]) -> list[str]:
    """Those called `test` and, unless one of them has pytest, the smallest that does."""
    taken = [name for name in optional if TESTS.intersection(words_of(name))]
    with_pytest = [name for name in optional if any(package.startswith("pytest") for package in optional[name])]
    if with_pytest and not set(with_pytest).intersection(taken):
        taken.append(min(with_pytest, key=lambda name: len(optional[name])))
    return taken
