"""What a Python package declares in pyproject.toml, setup.cfg or setup.py. None of its code is run."""

from __future__ import annotations

import ast
import configparser
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec.toml
from msgspec import Struct
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from tflaunch.protocol.errors import SpecError
from tflaunch.render.dependencies import poetry
from tflaunch.render.dependencies.model import Dependencies, parse_entry

METADATA_FILES = ("setup.cfg", "setup.py", "pyproject.toml")
PACKAGE_FILES = re.compile(r"(?i)readme|licen[cs]e|copying|notice|authors|change|history|version|manifest\.in")
SETUP_KEYS = {"name": "name", "python_requires": "requires-python", "install_requires": "dependencies"}
SETUP_KEYS |= {"extras_require": "optional-dependencies"}


class Package(Struct, rename="kebab"):
    """The keys of pyproject.toml's [project], which the other forms are turned into, and where they came from."""

    name: str = ""
    requires_python: str = ""
    dependencies: list[str] = []
    optional_dependencies: dict[str, list[str]] = {}
    scripts: dict[str, str] = {}
    # The keys that only a build of the package can tell.
    dynamic: list[str] = []
    file: str = ""
    installable: bool = True
    from_elsewhere: list[str] = []
    own_index: bool = False
    # Like extras, but pip cannot be asked for them: [dependency-groups] and Poetry's groups.
    groups: dict[str, list[str]] = {}
    compiles: bool = False
    # setuptools looks for the code by itself, and stops at a second folder.
    guesses_folders: bool = False

    def optional(self) -> dict[str, list[str]]:
        return {canonicalize_name(name): lines for name, lines in (self.groups | self.optional_dependencies).items()}


def read_package(found: Dependencies, folder: Path) -> Package | None:
    keys: dict[str, Any] = {}
    for name, reader in zip(METADATA_FILES, (_setup_cfg, _setup_py, _pyproject), strict=True):
        if not (found.root / folder / name).is_file():
            continue
        try:
            own = reader(found, folder / name)
            SpecifierSet(msgspec.convert(own, Package).requires_python)
        except (ValueError, TypeError, AttributeError, SyntaxError, configparser.Error) as error:
            raise SpecError(f"{folder / name} does not describe a project as pip expects: {error}") from None
        if not own:
            found.files_read.remove(folder / name)
        elif own.get("dependencies") or not keys:
            keys["file"] = str(folder / name)
        keys |= own
    return msgspec.convert(keys, Package) if keys else None


def add_package(found: Dependencies, folder: Path, extras: Sequence[str], place: str) -> None:
    """Have the image install the package in this folder."""
    if not (package := read_package(found, folder)):
        raise SpecError(f"{place}: {folder} has no pyproject.toml or setup.py that describes a package", "remove it")
    unknown = {"dependencies", *["optional-dependencies"] * bool(extras)} & set(package.dynamic)
    if unknown:
        found.notices.append(
            f"{package.file} computes its dependencies, so the build installs them with the code; "
            "if they pin TensorFlow, put that pin in requirements.txt too"
        )
    found.packages[f"{folder}[{','.join(extras)}]" if extras else str(folder)] = not unknown
    found.package_names.add(canonicalize_name(package.name))
    found.package_files += [folder / path for path in _read_by_build(found.root / folder)]
    found.compiled += [str(folder / "setup.py")] * package.compiles
    add_dependencies(found, package, extras)


def _read_by_build(folder: Path) -> list[Path]:
    """The README, the licence and the version, and any text file that the package's description names."""
    paths = [path for path in folder.iterdir() if PACKAGE_FILES.match(path.name)]
    paths += [path for pattern in ("*/VERSION*", "src/*/VERSION*", "*/version.txt") for path in folder.glob(pattern)]
    for description in (folder / name for name in METADATA_FILES if (folder / name).is_file()):
        suffixes = "md|rst|txt" + "|json" * (description.suffix == ".py")
        named = re.findall(rf"(?:\w[\w-]*/)*\w[\w.-]*\.(?:{suffixes})\b", description.read_text(errors="replace"))
        paths += [folder / name for name in named]
    return [path.relative_to(folder) for path in paths if path.is_file()]


def add_dependencies(found: Dependencies, package: Package, extras: Sequence[str] = ()) -> None:
    found.python &= package.requires_python
    groups = package.optional()
    lines = [*package.dependencies, *(line for extra in extras for line in groups.pop(canonicalize_name(extra), []))]
    for line in lines:
        entry = parse_entry(line, package.file)
        if entry.name == canonicalize_name(package.name):
            lines += [more for extra in entry.requirement.extras for more in groups.pop(canonicalize_name(extra), [])]
        elif package.own_index or entry.name in {canonicalize_name(name) for name in package.from_elsewhere}:
            found.from_elsewhere.append(entry)
        else:
            found.requirements.append(entry)


def read_toml(found: Dependencies, path: Path) -> dict[str, Any]:
    try:
        return msgspec.toml.decode(found.read(path), type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise SpecError(f"{path}: {error}") from None


def _pyproject(found: Dependencies, path: Path) -> dict[str, Any]:
    document = read_toml(found, path)
    tool = msgspec.convert(document.get("tool", {}), dict[str, Any])
    project = msgspec.convert(document.get("project", {}), dict[str, Any])
    keys = poetry.as_project(tool["poetry"]) if "poetry" in tool else {}
    dynamic = set(project.get("dynamic", [])) - {key for key in keys if keys[key]}
    keys |= {key: value for key, value in project.items() if key != "dynamic"}
    if listed := tool.get("setuptools", {}).get("dynamic", {}).get("dependencies"):
        keys["dependencies"] = _from_files(found, path, listed.get("file", []))
    elif "dependencies" in dynamic and not (found.root / path.with_name("setup.py")).exists():
        keys["dynamic"] = ["dependencies"]
    if "optional-dependencies" in dynamic:
        keys["dynamic"] = [*keys.get("dynamic", []), "optional-dependencies"]
    if groups := msgspec.convert(document.get("dependency-groups", {}), dict[str, list[Any]]):
        keys["groups"] = keys.get("groups", {}) | {name: _group(groups, name) for name in groups}
    if sources := tool.get("uv", {}).get("sources"):
        keys["from-elsewhere"] = list(sources)
    indexes = [*tool.get("uv", {}).get("index", []), *tool.get("poetry", {}).get("source", [])]
    if any("url" in index and not index.get("explicit") and index.get("priority") != "explicit" for index in indexes):
        keys["own-index"] = True
    if project and "build-system" not in document and not project.get("scripts"):
        keys["installable"] = (found.root / path.with_name("setup.py")).exists()
    has_setup = any((found.root / path.with_name(name)).exists() for name in ("setup.py", "setup.cfg", "src"))
    names_code = {"packages", "py-modules", "package-dir"} & set(tool.get("setuptools", {}))
    if project and "setuptools" in document.get("build-system", {}).get("build-backend", "setuptools"):
        keys["guesses-folders"] = not has_setup and not names_code
    return keys


def _group(groups: dict[str, list[Any]], name: str) -> list[str]:
    others = {key: lines for key, lines in groups.items() if key != name}
    parts = (
        [each] if isinstance(each, str) else _group(others, each.get("include-group")) for each in groups.get(name, [])
    )
    return [line for part in parts for line in part]


def _setup_cfg(found: Dependencies, path: Path) -> dict[str, Any]:
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_string(found.read(path), str(path))
    sections = {name: dict(parser[name]) for name in parser.sections()}

    def listed(text: str) -> list[str]:
        return _from_files(found, path, text[5:].split(",")) if text.startswith("file:") else _lines(text)

    given: dict[str, Any] = sections.get("metadata", {}) | sections.get("options", {})
    if "install_requires" in given:
        given["install_requires"] = listed(given["install_requires"])
    if extras := sections.get("options.extras_require"):
        given["extras_require"] = {name: listed(text) for name, text in extras.items()}
    return _from_setup(given | {"entry_points": sections.get("options.entry_points", {})})


def _setup_py(found: Dependencies, path: Path) -> dict[str, Any]:
    nodes = list(ast.walk(ast.parse(found.read(path), str(path))))
    names = [node.id for node in nodes if isinstance(node, ast.Name)]
    # A name that appears only in its assignment and in one use cannot have been changed between them.
    assigned = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
    constants = {name: value for name, value in assigned.items() if names.count(name) == 2}
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("setup")]
    given, dynamic = {}, []
    for keyword in (keyword for call in calls for keyword in call.keywords):
        try:
            given[keyword.arg or ""] = ast.literal_eval(constants.get(ast.unparse(keyword.value), keyword.value))
        except ValueError:
            dynamic.append(SETUP_KEYS.get(keyword.arg or "install_requires", ""))
    if "install_requires" in given:
        given["install_requires"] = _lines(given["install_requires"])
    if isinstance(extras := given.get("extras_require"), dict):
        given["extras_require"] = {name: _lines(lines) for name, lines in extras.items()}
    compiles = any(keyword.arg == "ext_modules" for call in calls for keyword in call.keywords)
    return _from_setup(given) | {"dynamic": dynamic, "compiles": compiles} if calls else {}


def _from_setup(given: dict[str, Any]) -> dict[str, Any]:
    keys = {ours: given[theirs] for theirs, ours in SETUP_KEYS.items() if theirs in given}
    points = given.get("entry_points")
    if isinstance(points, dict) and (scripts := _lines(points.get("console_scripts", []))):
        keys["scripts"] = dict(re.split(r"\s*=\s*", line, maxsplit=1) for line in scripts)
    return keys


def _from_files(found: Dependencies, beside: Path, names: str | list[str]) -> list[str]:
    paths = [found.locate(beside.parent / name, str(beside)) for name in _lines(names)]
    return _lines([found.read(path) for path in paths])


def _lines(text: str | Sequence[str]) -> list[str]:
    lines = (text if isinstance(text, str) else "\n".join(text)).splitlines()
    return [bare for line in lines if (bare := re.sub(r"(^|\s)#.*", "", line).strip())]
