"""Which of a project's files say what it depends on."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from tflaunch.protocol.errors import SpecError
from tflaunch.render.dependencies.model import Dependencies, parse_entry
from tflaunch.render.dependencies.packages import (
    METADATA_FILES,
    Package,
    add_dependencies,
    add_package,
    read_package,
    read_toml,
)
from tflaunch.render.dependencies.requirement_files import add_file
from tflaunch.render.dependencies.versions import BUILDS

MAIN_FILE = Path("requirements.txt")
OTHER_FILES = ("[Rr]equirement*.txt", "*[-_]requirements.txt", "requirements/*.txt", "requirements.in")
NESTED_FILES = ("[!.]*/requirements.txt",)
NOT_FOR_TRAINING = r"dev(elop(ment)?)?|local|test(s|ing)?|docs?|lint|ci|build|constraints|mac(os)?|win(dows)?"
# Among several files or extras, the first of these words decides.
PREFERRED = ("train", "training", "gpu", "cuda", "prod", "production", "main", "base", "common")
LOCKS = ("uv.lock", "poetry.lock", "pdm.lock")
UNREAD = {
    "environment.yml": "list its Python packages in requirements.txt, and the rest under deploy.system_packages",
    "Pipfile": "run `pipenv requirements > requirements.txt`",
}
UNREAD["environment.yaml"] = UNREAD["environment.yml"]
# `pip freeze` on Windows, macOS or an old Ubuntu lists these without a marker.
NOT_FOR_LINUX = r"py(pi)?win32|pywinpty|windows-curses|pyobjc.*|tensorflow-(metal|directml.*)|pkg-resources"


def find_dependencies(root: Path) -> Dependencies:
    found = Dependencies(root)
    package = read_package(found, Path())
    nested = matching(root, NESTED_FILES)
    if package and (package.dependencies or "dependencies" in package.dynamic):
        nested = [path for path in nested if not package.dependencies and _package_names(root, path)]
    files = matching(root, OTHER_FILES) or nested
    if chosen := _choose_file(root, files):
        add_file(found, chosen)
    if package:
        _add_own_package(found, package)
    _add_locked_tensorflow(found)
    # tflaunch is on no package index, and the image has it.
    supplied = {*found.package_names, "tflaunch"}
    _check_sources(found, supplied)
    found.requirements = [entry for entry in found.requirements if entry.name not in supplied]
    found.links = [link for link in found.links if _named_in(link) not in supplied]
    if unread := [str(path) for path in files if path not in found.files_read]:
        found.notices.append(
            f"did not read {', '.join(unread)}; to install one, add `-r FILE` to {chosen or MAIN_FILE}"
        )
    for name in (name for name in UNREAD if (root / name).is_file()):
        if not chosen and not found.requirements:
            raise SpecError(f"{name}: the image installs with pip, which cannot read this file", UNREAD[name])
        found.notices.append(f"did not read {name}; if the image needs more from it, {UNREAD[name]}")
    for entry in [entry for entry in found.requirements if re.fullmatch(NOT_FOR_LINUX, entry.name) and entry.applies()]:
        found.requirements.remove(entry)
        found.notices.append(f"the image leaves out {entry}, which pip cannot install on Linux")
    return found


def matching(root: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path.relative_to(root) for pattern in patterns for path in root.glob(pattern)})


def _package_names(root: Path, file: Path) -> bool:
    """Whether the list that the project's package computes may come from this file."""
    text = "".join(path.read_text(errors="replace") for path in map(root.joinpath, matching(root, METADATA_FILES)))
    return all(part in text for part in file.parts)


def _words(name: str | Path) -> list[str]:
    return re.findall(r"[a-z]+", str(name).lower())


def _for_training(name: str | Path) -> bool:
    return not any(re.fullmatch(NOT_FOR_TRAINING, word) for word in _words(name))


def _rank(name: str | Path) -> int:
    return min((PREFERRED.index(word) for word in _words(name) if word in PREFERRED), default=len(PREFERRED))


def _choose_file(root: Path, files: list[Path]) -> Path | None:
    if MAIN_FILE in files:
        return MAIN_FILE
    usable, included = list(filter(_for_training, files)), set()
    for path in usable:
        trial = Dependencies(root)
        # A fault matters only in the file that is chosen.
        with contextlib.suppress(SpecError):
            add_file(trial, path)
        included |= set(trial.files_read) - {path}
    # A .txt file was most likely compiled from the .in file.
    outer = [path for path in usable if path not in included and (path.suffix == ".txt" or usable == [path])]
    best = min(outer or usable, key=_rank, default=None)
    if best and len(outer) > 1 and _rank(best) == len(PREFERRED):
        raise SpecError(
            f"cannot tell which of {', '.join(map(str, outer))} the image should install",
            f"write a {MAIN_FILE} with a line such as `-r {outer[0]}`",
        )
    return best


def _named_in(link: str) -> str | None:
    egg = re.search(r"[#&]egg=([\w.-]+)", link)
    return canonicalize_name(egg[1]) if egg else None


def _add_own_package(found: Dependencies, package: Package) -> None:
    name = canonicalize_name(package.name)
    # Many a project runs without being installed, and cannot be.
    wanted = package.scripts or (name and (found.root / "src" / name.replace("-", "_")).is_dir())
    lists = [path for path in found.files_read if path.name not in METADATA_FILES]
    listed = found.requirements and any(_package_names(found.root, path) for path in lists)
    only_a_build_knows = "dependencies" in package.dynamic and not listed
    # `pip freeze` writes `-e .` as the address of the project's repository.
    frozen = name in map(_named_in, found.links)
    if not any(path.partition("[")[0] == "." for path in found.packages):
        if frozen or ((wanted or only_a_build_knows) and package.installable):
            add_package(found, Path(), (), package.file)
        else:
            add_dependencies(found, package)
    if package.installable:
        found.commands = package.scripts
    if package.installable and package.guesses_folders:
        found.notices.append(
            "setuptools will take k8s/ and outputs/ for packages when you run `pip install -e .` here; "
            "name yours under [tool.setuptools] in pyproject.toml. The image's build is not affected"
        )
    # A requirements file that names TensorFlow is taken to be whole.
    if not any(entry.is_from_requirements_file for entry in found.named(BUILDS)):
        _add_extras(found, package)


def _add_extras(found: Dependencies, package: Package) -> None:
    """Projects often leave TensorFlow, or all that training needs, to an extra such as [gpu] or [train]."""
    optional = package.optional()
    names = sorted(optional, key=lambda name: (not _for_training(name), _rank(name), len(optional[name])))
    taken = [name for name in names if name in ("train", "training")]
    add_dependencies(found, package, taken)
    for name in names:
        add_dependencies(trial := Dependencies(found.root), package, [name])
        if not found.named(BUILDS) and trial.named(BUILDS):
            add_dependencies(found, package, [name])
            taken.append(name)
    if taken:
        found.notices.append(f"the image has the optional dependencies [{', '.join(taken)}] of {package.file}")
    installed = {entry.name for entry in found.requirements}
    lacking = [name for name in names if any(parse_entry(line, name).name not in installed for line in optional[name])]
    if left := [name for name in lacking if name not in taken and _for_training(name)]:
        found.notices.append(
            f"did not install the optional dependencies [{', '.join(left)}]; list what training needs in {MAIN_FILE}"
        )


def _add_locked_tensorflow(found: Dependencies) -> None:
    if any(entry.is_from_requirements_file and entry.requirement.specifier for entry in found.named(BUILDS)):
        return
    for name in [name for name in LOCKS if (found.root / name).is_file()][:1]:
        locked = read_toml(found, Path(name)).get("package", [])
        for package in ("tensorflow", "tensorflow-cpu", "keras"):
            forks = {each.get("version"): _fork_marker(each) for each in locked if each.get("name") == package}
            if len(forks) == 1:
                found.constraints += [parse_entry(f"{package}=={version}", name) for version in forks]
            elif all(forks.values()):
                found.constraints += [parse_entry(f"{package}=={version};{on}", name) for version, on in forks.items()]
        found.notices.append(f"{name} gives only TensorFlow's and Keras's versions; export it to {MAIN_FILE} for all")


def _fork_marker(locked: dict[str, Any]) -> str:
    """Where a lock has several versions of a package, the Pythons and systems that this one is for."""
    markers = locked.get("resolution-markers") or [locked.get("markers")]
    return " or ".join(f"({marker})" for marker in markers if isinstance(marker, str))


def _check_sources(found: Dependencies, supplied: set[str]) -> None:
    """A package of the same name on the public index may be anyone's."""
    exported = {entry.name for entry in found.requirements if entry.is_from_requirements_file}
    if missing := [entry for entry in found.from_elsewhere if entry.name not in supplied | exported]:
        raise SpecError(
            f"{missing[0]} comes from a source that only uv or Poetry knows",
            f"run `uv export -o {MAIN_FILE}` or `poetry export -o {MAIN_FILE}`",
        )
