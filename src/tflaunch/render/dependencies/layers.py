"""The lists that install.py reads, one for each layer of the image.

A stage of the build writes them from the project's files. Docker redoes a layer only when its list has changed.
"""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from tflaunch.render.dependencies.model import Dependencies, Entry
from tflaunch.render.dependencies.system import listed_in
from tflaunch.render.dependencies.versions import BUILDS, Choice, launcher_requirements
from tflaunch.render.wheel import TEMPLATE
from tflaunch.spec.load import DEFAULT_NAME

CUDA_WHEEL = re.compile(r"nvidia-.*-cu12")


def is_locked(found: Dependencies, choice: Choice) -> bool:
    """Whether tflaunch's own locks, which are for Python 3.11 and later, serve the project."""
    locked = re.search(rf"(?m)^tensorflow=={re.escape(str(choice.tensorflow))} ", (TEMPLATE / "cpu.lock").read_text())
    return bool(locked) and choice.python != "3.10" and not _cuda_pins(found, choice)


def write_lists(found: Dependencies, choice: Choice | None, folder: Path) -> None:
    """Without a choice, TensorFlow and CUDA are left to the user's base image."""
    for name, lines in _lists(found, choice).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(f"{line}\n" for line in lines), "utf-8")
    for path in found.archives:
        source, copy = found.root / path, folder / "app" / path
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copytree(source, copy, dirs_exist_ok=True) if source.is_dir() else shutil.copy(source, copy)


def _lists(found: Dependencies, choice: Choice | None) -> dict[str, list[str]]:
    def for_app(entry: Entry) -> bool:
        return entry.name not in BUILDS and not (choice and CUDA_WHEEL.fullmatch(entry.name))

    lines = [*_lines(filter(for_app, found.requirements)), *found.links]
    hashed = [line for line in lines if "--hash" in line]
    unhashed = [re.sub(r" --hash[= ]\S+", "", line) for line in lines]
    # pip takes no extras in a constraint.
    constraints = [re.sub(r"^([\w.-]+)\[.*?\]", r"\1", str(e.requirement)) for e in filter(for_app, found.constraints)]
    system = {*listed_in(found.root / DEFAULT_NAME), *["git"] * any("git+" in line for line in lines)}
    indexes = [option for option in found.options if not option.startswith(("--find-links", "--no-index"))]
    own_versions = choice and not is_locked(found, choice)
    return {
        "tensorflow.txt": [*indexes, *_tensorflow(found, choice)] if own_versions or not choice else [],
        "cuda.txt": [*indexes, *_lines(_cuda_pins(found, choice))] if choice and own_versions else [],
        "system.txt": sorted(system),
        "app/hashed.txt": [*found.options, *hashed] if hashed else [],
        "app/requirements.txt": [*found.options, *unhashed, *_lines(launcher_requirements())],
        "app/constraints.txt": constraints,
        "code.txt": [f"{'--no-deps' if known else '--deps'} {package}" for package, known in found.packages.items()],
    }


def _tensorflow(found: Dependencies, choice: Choice | None) -> list[str]:
    if not choice:
        # As Windows's and macOS's builds have no wheels for Linux, they stand for the plain one.
        asked = [str(entry.requirement) for entry in (*found.requirements, *found.constraints) if entry.name in BUILDS]
        return [re.sub(r"(?i)^tensorflow.(intel|macos)", "tensorflow", line) for line in asked] or ["tensorflow"]
    pin = f"tensorflow=={choice.tensorflow}"
    if hashed := [entry for entry in found.named(["tensorflow"], choice.python) if "--hash" in entry.options]:
        return [f"{pin} {hashed[0].options}"]
    # The largest of its dependencies, so that a later layer need not replace them.
    large = found.named(["keras", "numpy"], choice.python)
    return [pin, *(f"{entry.name}{entry.requirement.specifier}" for entry in large)]


def _cuda_pins(found: Dependencies, choice: Choice) -> list[Entry]:
    names = [entry.name for entry in (*found.requirements, *found.constraints)]
    return found.named(filter(CUDA_WHEEL.fullmatch, names), choice.python)


def _lines(entries: Iterable[Entry]) -> list[str]:
    return list(dict.fromkeys(f"{entry.requirement} {entry.options}".strip() for entry in entries))
