"""Which of a project's files say what it depends on. `init`, the build and each job find them with this same code."""

from __future__ import annotations

import glob
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec.toml
from msgspec import Struct

from tflaunch.protocol.errors import SpecError
from tflaunch.render.system_packages import listed_in
from tflaunch.scaffold import extras
from tflaunch.scaffold import requirement_files as pip
from tflaunch.scaffold.extras import extras_in, groups_in, names_in, table
from tflaunch.spec.load import DEFAULT_NAME

PYPROJECT, PIPFILE = Path("pyproject.toml"), Path("Pipfile")
PIPFILE_TABLES = ("packages", "source", "requires", "scripts", "pipenv")
# Of several, the first is obeyed.
LOCKS = ("uv.lock", "poetry.lock", "pdm.lock", "Pipfile.lock", "pylock.toml")
SETTINGS = ("uv.toml", "poetry.toml", "pdm.toml")
CONDA_FILES = ("*env*.y*ml", "conda*.y*ml", "pixi.toml")
ABOUT_THE_PROJECT = re.compile(r"(?i)readme|licen[cs]e|copying|notice|authors|change|history|version|manifest\.in")
# The parts of pyproject.toml that decide what gets installed.
DECIDING = (
    *("dependency-groups", "build-system", "tool.uv", "tool.pixi", "tool.setuptools", "tool.flit"),
    *(f"project.{key}" for key in ("name", "version", "requires-python", "dynamic", "dependencies")),
    *(f"project.{key}" for key in ("optional-dependencies", "scripts", "gui-scripts", "entry-points")),
    *(f"tool.poetry.{key}" for key in ("name", "version", "dependencies", "dev-dependencies", "group", "extras")),
    *(f"tool.poetry.{key}" for key in ("source", "scripts", "plugins", "packages", "package-mode")),
    *(f"tool.pdm.{key}" for key in ("dev-dependencies", "source", "resolution", "build")),
    *(f"tool.hatch.{key}" for key in ("metadata", "build")),
)


class Declared(Struct):
    """Every Path but `root` is relative to it."""

    root: Path
    # Each file that is read, without its comments and without the settings of other tools.
    texts: dict[Path, str] = {}
    pyproject: dict[str, Any] = {}
    lock: Path | None = None
    # pyproject.toml, setup.py or setup.cfg, where it describes a package.
    package: Path | None = None
    requirements: Path | None = None
    test_requirements: list[Path] = []
    # Wheels, folders of wheels and packages that lie in the project.
    local: list[Path] = []
    # The names of extras and groups.
    for_training: list[str] = []
    for_tests: list[str] = []
    notices: list[str] = []

    @property
    def is_dynamic(self) -> bool:
        """Whether only a build of the project's package can tell its dependencies."""
        project = table(self.pyproject, "project")
        computed = {"dependencies", "optional-dependencies"}.intersection(project.get("dynamic", ()))
        return self.package is not None and (bool(computed) or self.package != PYPROJECT)

    @property
    def commands(self) -> dict[str, str]:
        """Those that installing the project provides, each with its `module:function`."""
        stated = table(self.pyproject, "project", "scripts") or table(self.pyproject, "tool", "poetry", "scripts")
        setup = "".join(self.texts.get(Path(name), "") for name in ("setup.py", "setup.cfg"))
        points = re.findall(r"([\w.-]+) *= *([\w.]+:[\w.]+)", setup.partition("console_scripts")[2])
        return {name: str(function) for name, function in stated.items()} or dict(points)

    def mentions(self, pattern: str) -> bool:
        return any(re.search(pattern, text) for text in self.texts.values())


def find_declared(root: Path, chosen: list[str] | None = None) -> Declared:
    """`chosen` stands for the `deploy.extras` of the project's spec."""
    found = Declared(root)
    found.pyproject, found.package = _add_package(found, Path())
    if (root / PIPFILE).is_file():
        found.texts[PIPFILE] = json.dumps(read_toml(root, PIPFILE), sort_keys=True, default=str)
    found.lock = next((Path(name) for name in LOCKS if (root / name).is_file()), None)
    for path in [*filter(None, [found.lock]), *pip.matching(root, SETTINGS)]:
        found.texts[path] = pip.without_comments(pip.read_text(root, path))
    _add_requirements(found)
    _choose_extras(found, sorted(listed_in(root / DEFAULT_NAME, "extras")) if chosen is None else chosen)
    for path in found.local:
        if path != Path() and (root / path).is_dir():
            _add_package(found, path)
    present = pip.matching(root, (*LOCKS, "pylock.*.toml", *pip.OTHER_FILES))
    if unread := [str(path) for path in present if path not in found.texts]:
        found.notices.append(f"did not read {', '.join(unread)}; to install a list, add `-r FILE` to {pip.MAIN_FILE}")
    return found


def conda_files(found: Declared) -> list[Path]:
    """One in a subfolder may be for the docs, so it counts only where nothing else is declared."""
    above = ("",) if found.texts else ("", "[!.]*/")
    named = pip.matching(found.root, (folder + name for folder in above for name in CONDA_FILES))
    return [path for path in named if path.suffix == ".toml" or "dependencies:" in pip.read_text(found.root, path)]


def check_not_for_conda(found: Declared) -> None:
    """A requirements file beside them says that pip's packages will do."""
    files = list(map(str, conda_files(found)))
    if table(found.pyproject, "tool", "pixi"):
        files.append(f"[tool.pixi] of {PYPROJECT}")
    if files and found.requirements not in pip.matching(found.root, pip.OTHER_FILES):
        raise SpecError(
            f"{files[0]} lists packages for conda, which the image's build cannot install",
            f"list the Python packages in {pip.MAIN_FILE} and the rest under deploy.system_packages; or build an "
            "image that has this environment, and use it with `tflaunch init --base IMAGE` or `tflaunch run --image`",
        )
    if files:
        found.notices.append(f"warning: the image has the packages of {found.requirements}, and none of {files[0]}")


def read_toml(root: Path, path: Path) -> dict[str, Any]:
    try:
        return msgspec.toml.decode(pip.read_text(root, path), type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise SpecError(f"{path}: {error}") from None


def _add_package(found: Declared, folder: Path) -> tuple[dict[str, Any], Path | None]:
    """Its pyproject.toml, and the file that describes it as a package."""
    root, document, described = found.root, {}, []
    if (root / (path := folder / PYPROJECT)).is_file():
        document = read_toml(root, path)
        parts = {key: table(document, *key.split(".")[:-1]).get(key.rpartition(".")[2]) for key in DECIDING}
        if deciding := {key: part for key, part in parts.items() if part}:
            found.texts[path] = json.dumps(deciding, sort_keys=True, default=str)
        if "project" in document or table(document, "tool", "poetry"):
            described.append(path)
    for path in (folder / name for name in ("setup.py", "setup.cfg") if (root / folder / name).is_file()):
        text = pip.read_text(root, path)
        if path.suffix == ".cfg":  # Other tools keep their settings there too.
            text = "".join(re.findall(r"(?ms)^\[options[\w.]*\].*?(?=^\[|\Z)", text))
        if path.suffix == ".py" or text:
            found.texts[path] = pip.without_comments(text)
            described.append(path)
    # A build may read its list from a file that it names.
    named = re.findall(r"\w[\w.-]*\.(?:txt|in)\b", "".join(found.texts.get(path, "") for path in described))
    patterns = [above + name for name in named for above in ("", "*/", "*/*/") if not ABOUT_THE_PROJECT.match(name)]
    for listing in pip.matching(root / folder, patterns):
        # Its path may be put together from parts, so each part must be named.
        if all(any(part in found.texts.get(path, "") for path in described) for part in listing.parts):
            found.texts[folder / listing] = pip.without_comments(pip.read_text(root, folder / listing))
    found.local += [path for path in _sources(root, folder, document) if path not in found.local]
    return document, next(iter(described), None)


def _sources(root: Path, folder: Path, pyproject: dict[str, Any]) -> Iterator[Path]:
    """The paths that uv, Poetry or PDM take a dependency from."""
    uv, poetry = (table(pyproject, "tool", tool) for tool in ("uv", "poetry"))
    text = json.dumps([uv.get("sources"), poetry.get("dependencies"), groups_in(pyproject)], ensure_ascii=False)
    names = re.findall(r'"path": "(.*?)"', text) + re.findall(r"\$\{PROJECT_ROOT\}/([^\s'\"#]+)", str(pyproject))
    yield from (pip.locate(root, folder / name, folder / PYPROJECT) for name in names)
    for member in table(uv, "workspace").get("members", ()):
        for path in sorted(glob.glob(f"{member}/{PYPROJECT}", root_dir=root / folder, recursive=True)):
            yield pip.locate(root, (folder / path).parent, folder / PYPROJECT)


def _add_requirements(found: Declared) -> None:
    root = found.root
    files = pip.matching(root, pip.OTHER_FILES)
    if found.lock or PIPFILE in found.texts:
        found.requirements = pip.MAIN_FILE if pip.MAIN_FILE in files else None
    else:
        lists_any = found.package == PYPROJECT and '.dependencies"' in found.texts.get(PYPROJECT, "")
        nested = [] if lists_any else pip.matching(root, pip.NESTED_FILES)
        found.requirements = pip.choose_file(root, files) or pip.choose_file(root, nested)
    included = _add_list(found, found.requirements) if found.requirements else []
    others = {str(path): names_in(pip.read_text(root, path).splitlines()) for path in files if path not in included}
    for path in map(Path, extras.for_tests(others)):
        try:
            _add_list(found, path)
            found.test_requirements.append(path)
        except SpecError as error:
            found.notices.append(f"warning: the image lacks the packages of {path}: {error.cause}")


def _add_list(found: Declared, path: Path) -> list[Path]:
    texts = pip.with_includes(found.root, path)
    found.local += [path for path in pip.local_paths(found.root, texts) if path not in found.local]
    found.texts |= texts
    return list(texts)


def _choose_extras(found: Declared, chosen: list[str]) -> None:
    pyproject, pipfile = found.pyproject, json.loads(found.texts.get(PIPFILE, "{}"))
    categories = {name.removesuffix("-packages"): pipfile[name] for name in pipfile if name not in PIPFILE_TABLES}
    listed = [*extras_in(pyproject).items(), *groups_in(pyproject).items(), *categories.items()]
    optional: dict[str, set[str]] = {}
    for name, requirements in (pair for pair in listed if pair[1]):
        optional[name] = optional.get(name, set()) | names_in(requirements)
    required = names_in(table(pyproject, "project").get("dependencies")) | names_in(pipfile.get("packages"))
    poetry = table(pyproject, "tool", "poetry", "dependencies")
    required |= names_in([name for name in poetry if not table(poetry, name).get("optional")])
    required |= names_in(found.texts[found.requirements].splitlines() if found.requirements else [])
    usual = table(pyproject, "tool", "uv").get("default-groups", ())
    chosen = [*chosen, *(name for name in groups_in(pyproject) if usual == "all" or name in usual)]
    chosen += extras.for_training(optional, required.union(*(optional.get(name, ()) for name in chosen)))
    found.for_training = list(dict.fromkeys(chosen))
    found.for_tests = [name for name in extras.for_tests(optional) if name not in chosen]
    if taken := [*found.for_training, *found.for_tests]:
        found.notices.append(f"the image has the optional dependencies [{', '.join(taken)}]")
    if left := [name for name in optional if name not in taken and pip.is_for_training(name)]:
        found.notices.append(f"did not install the optional dependencies [{', '.join(left)}]; deploy.extras adds them")
