"""A .dockerignore that lets in a project's code and keeps out its data.

Docker's classic builder never enters an ignored folder, so `*` with `!**/*.py` would lose every package. Files are
ignored by their suffix instead, and what has none is named.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path

from docker.utils.build import PatternMatcher

SCRIPTS_AND_SETTINGS = ("*.py", "*.sh", "*.yaml", "*.yml", "*.toml", "*.cfg", "*.ini", "config*.json")
EXTENSION_CODE = ("*.c", "*.cc", "*.cpp", "*.h", "*.hpp", "*.pyx", "*.pxd")
CODE = (*SCRIPTS_AND_SETTINGS, *EXTENSION_CODE)
HEADING = "# Only code goes into the image. Add a `!PATTERN` line at the end for whatever else it needs."
TOOLS = ("**/.*/**", "**/node_modules", "**/site-packages/**")
USUAL_DATA = ("data", "datasets", "outputs")
# Also those that are added later, and those that a later `-e .` would read.
DEPENDENCY_FILES = ("requirements*", "constraints*.txt", "uv.lock", "poetry.lock", "pdm.lock", "README*", "LICENSE*")
MOST_NAMED = 12


def ignore_file(folder: Path, needed: Iterable[Path]) -> str:
    names = sorted({*_not_code(folder, folder), *(name for name in USUAL_DATA if not (folder / name).exists())})
    named = [f"/{_escaped(name)}" for name in names if name.isprintable()]
    code = [f"!**/{pattern}" for pattern in CODE]
    more = [str(path) for path in needed if not any(fnmatch(str(path), glob) for glob in (*CODE, *DEPENDENCY_FILES))]
    let_in = [f"!{pattern}" for pattern in (*DEPENDENCY_FILES, *map(_escaped, sorted(set(more))))]
    return "\n".join([HEADING, "**/*.*", *code, *TOOLS, *named, *let_in, "!.tflaunch/*", ""])


def files_let_in(folder: Path, ignore: Path) -> set[Path]:
    """What a build sees under that ignore file, with the folders that lead to it."""
    lines = (line.strip() for line in ignore.read_text("utf-8-sig", errors="replace").splitlines())
    # This library knows no escapes, so a wildcard stands in for each escaped sign.
    patterns = [re.sub(r"\\.", "?", line) for line in lines if not line.startswith("#")]
    paths = set(map(Path, PatternMatcher(patterns).walk(str(folder.resolve()))))
    return paths | {parent for path in paths for parent in path.parents}


def describe_left_out(folder: Path, let_in: set[Path]) -> str:
    """The files and folders that the code may miss, the outermost first."""
    groups: dict[tuple[Path, str], list[str]] = {}
    for parent in sorted((path for path in let_in if (folder / path).is_dir()), key=lambda p: (len(p.parts), p)):
        for path in sorted((folder / parent).iterdir()):
            if (relative := parent / path.name) not in let_in and not _belongs_to_a_tool(path):
                kind = path.name if path.is_dir() else path.suffix
                groups.setdefault((parent, kind), []).append(f"{relative}{'/' * path.is_dir()}")
    names = []
    for (parent, suffix), paths in groups.items():
        names += paths if len(paths) <= 3 or not suffix else [f"{parent / '*'}{suffix} ({len(paths)} files)"]
    return ", ".join(names[:MOST_NAMED]) + f" and {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED)


def _belongs_to_a_tool(path: Path) -> bool:
    hidden = path.name.startswith(".") and path.name != ".env"
    made = path.name == "__pycache__" or path.suffix in (".egg-info", ".Dockerfile", ".dockerignore", ".pyc")
    return hidden or made or os.path.exists(path / "pyvenv.cfg")


def _escaped(name: str) -> str:
    return re.sub(r"[][*?\\]", r"\\\g<0>", name)


def _not_code(root: Path, folder: Path) -> Iterator[str]:
    for path in folder.iterdir():
        if "." in path.name or path.name in ("Dockerfile", "__pycache__"):
            continue
        if not path.is_symlink() and _holds_code(path):
            yield from _not_code(root, path)
        elif path.is_dir() or not os.access(path, os.X_OK):
            yield str(path.relative_to(root))


def _holds_code(folder: Path) -> bool:
    if os.path.exists(folder / "pyvenv.cfg"):
        return False
    return any(fnmatch(name, pattern) for _, _, names in os.walk(folder) for name in names for pattern in CODE)
