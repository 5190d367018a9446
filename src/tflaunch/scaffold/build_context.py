"""A .dockerignore that lets in a project's code and keeps out its data.

Docker's classic builder never enters an ignored folder, so `*` with `!**/*.py` would lose every package. Files are
ignored by their suffix instead, and what has none is named. The build drops those that are added later.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path

from tflaunch.protocol.messages import listed
from tflaunch.protocol.project import VENDORED
from tflaunch.scaffold.declared import ABOUT_THE_PROJECT, Declared
from tflaunch.scaffold.ignore_rules import ONLY_CODE, IgnoreRules, escaped, walk
from tflaunch.scaffold.requirement_files import matching

SETTINGS = ("*.yaml", "*.yml", "*.toml", "*.cfg", "*.ini", "config*.json")
PROGRAMS = ("*.py", "*.sh", "*.c", "*.cc", "*.cpp", "*.h", "*.hpp", "*.pyx", "*.pxd")
CODE = (*SETTINGS, *PROGRAMS)
# These would pass for settings, or have no suffix to go by.
LOGINS = ("*[Ss]ecret*.*", "*[Cc]redential*.*", "credentials", "*kubeconfig*", "id_rsa", "id_ecdsa", "id_ed25519")
HEADING = f"{ONLY_CODE}\n# Add a `!PATTERN` line at the end for whatever else it needs."
TOOLS = ("**/.*/**", "**/node_modules", "**/site-packages/**")
USUAL_DATA = ("data", "datasets", "outputs")
# Also those that are added later, and those that a later `-e .` would read.
DEPENDENCY_FILES = ("*equirements*", "constraints*.txt", "*.lock", "Pipfile", "README*", "LICENSE*")
DOCKERFILE_START = re.compile(r"(?i)(?:[ \t]*(?:#.*|ARG .*)?\n)*[ \t]*FROM( +--\S+)? +\S+( +AS +\S+)?[ \t]*\n")
# A folder with more files than this holds data.
MOST_FILES, DEEPEST = 500, 4
MOST_NAMED = 12


def ignore_file(folder: Path, needed: Iterable[Path]) -> str:
    names = sorted({*_not_code(folder, folder), *(name for name in USUAL_DATA if not (folder / name).exists())})
    named = [f"/{escaped(name)}" for name in names]
    code = [*map("!**/{}".format, SETTINGS), *map("**/{}".format, LOGINS), *map("!**/{}".format, PROGRAMS)]
    let_in = [f"!{pattern}" for pattern in (*DEPENDENCY_FILES, *map(escaped, sorted(set(map(str, needed)))))]
    return "\n".join([HEADING, "**/*.*", *code, *TOOLS, *named, *let_in, "!.tflaunch/*", ""])


def has_other_builds(root: Path) -> bool:
    """Whether the project has a Dockerfile of its own, under any name."""
    for parent, folders, names in os.walk(root):
        if "pyvenv.cfg" in names or len(Path(parent).relative_to(root).parts) > DEEPEST:
            folders.clear()
            continue
        folders[:] = [name for name in folders if name not in (".git", "node_modules") and len(folders) <= MOST_FILES]
        for path in (Path(parent, name) for name in names if len(names) <= MOST_FILES or "docker" in name.lower()):
            if path.is_file() and os.access(path, os.R_OK):
                with path.open(encoding="utf-8-sig", errors="replace") as file:
                    start = file.read(8192) + "\n"
                if DOCKERFILE_START.match(start) and VENDORED not in start:
                    return True
    return False


def read_by_build(found: Declared) -> Iterator[Path]:
    """For each of the project's packages: its README, licence and version, and the text files that it names."""
    for folder in (found.root / path for path in (Path(), *found.local) if (found.root / path).is_dir()):
        descriptions = [folder / name for name in matching(folder, ("pyproject.toml", "setup.cfg", "setup.py"))]
        text = "".join(path.read_text(errors="replace") for path in descriptions)
        named = re.findall(r"(?:\w[\w-]*/)*\w[\w.-]*\.(?:md|rst|txt|json)\b", text)
        paths = [
            *map(folder.joinpath, named),
            *(path for path in folder.iterdir() if ABOUT_THE_PROJECT.match(path.name)),
        ]
        paths += map(folder.joinpath, matching(folder, ("*/VERSION*", "src/*/VERSION*", "*/version.txt")))
        yield from (path.relative_to(found.root) for path in paths if descriptions and path.is_file())


def files_let_in(folder: Path, ignore: Path) -> set[Path]:
    """What a build sees under that ignore file, with the folders that lead to it."""
    return with_parents(walk(folder, [IgnoreRules.read(ignore)]))


def with_parents(paths: Iterable[Path]) -> set[Path]:
    return {Path(), *(each for path in paths for each in (path, *path.parents))}


def describe_left_out(folder: Path, let_in: set[Path]) -> str:
    """The files and folders that the code may miss, the outermost first."""
    groups: dict[tuple[Path, str], list[str]] = {}
    for parent in sorted((path for path in let_in if (folder / path).is_dir()), key=lambda p: (len(p.parts), p)):
        for path in sorted((folder / parent).iterdir()):
            if (relative := parent / path.name) not in let_in and not _belongs_to_a_tool(path):
                kind = path.name if path.is_dir() else path.suffix
                groups.setdefault((parent, kind), []).append(f"{relative}/" if path.is_dir() else str(relative))
    names = []
    for (parent, suffix), paths in groups.items():
        names += paths if len(paths) <= 3 or not suffix else [f"{parent / '*'}{suffix} ({len(paths)} files)"]
    return listed(names, MOST_NAMED)


def _belongs_to_a_tool(path: Path) -> bool:
    hidden = path.name.startswith(".") and path.name != ".env"
    made = path.name.endswith(("__pycache__", ".egg-info", "Dockerfile", ".dockerignore", ".pyc"))
    return hidden or made or os.path.exists(path / "pyvenv.cfg")


def _not_code(root: Path, folder: Path) -> Iterator[str]:
    for path in folder.iterdir():
        if "." in path.name or path.name == "__pycache__":
            continue
        if not path.is_symlink() and _holds_code(path):
            yield from _not_code(root, path)
        elif path.is_dir() or not os.access(path, os.X_OK):
            yield str(path.relative_to(root))


def _holds_code(folder: Path) -> bool:
    if os.path.exists(folder / "pyvenv.cfg"):
        return False
    return any(fnmatch(name, pattern) for _, _, names in os.walk(folder) for name in names for pattern in CODE)
