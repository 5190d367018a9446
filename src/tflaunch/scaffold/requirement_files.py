"""pip's requirements files: which one is the project's, and which others it includes. uv reads what they ask for."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from tflaunch.protocol.errors import SpecError

MAIN_FILE = Path("requirements.txt")
OTHER_FILES = (
    "[Rr]equirement*.txt",
    "*[-_]requirements.txt",
    "requirements/*.txt",
    "requirements.in",
    "requirements*.lock",
)
NESTED_FILES = ("[!.]*/requirements.txt",)
NOT_FOR_TRAINING = r"dev(elop(ment)?)?|local|test(s|ing)?|docs?|lint|ci|build|constraints|mac(os)?|win(dows)?"
# Among several files or extras, the first of these words decides.
PREFERRED = ("train", "training", "gpu", "cuda", "prod", "production", "main", "base", "common")
INCLUDE = re.compile(r"(?m)^(?:-[rc]|--requirement|--constraint)[ \t=]*['\"]?(.*?)['\"]?$")
# `-e .[gpu]`, `./libs/x`, `x @ file:wheels/x.whl` or `--find-links wheels`.
LOCAL = re.compile(
    r"(?m)^(?:(?:-[ef]|--editable|--find-links)[ \t=]*|(?=[^-\s][^\s;]*(?:/|\.whl|\.tar\.gz)|\.|.*file:))"
    r"(?:[\w.-]+(?:\[.*?\])? *@ *(?=file:))?(?:file:(?://)?)?(?![\w+]+:|\S+ *@)([^\s\[;#]+)"
)


def matching(root: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path.relative_to(root) for pattern in patterns for path in root.glob(pattern) if path.is_file()})


def read_text(root: Path, path: Path) -> str:
    try:
        data = (root / path).read_bytes()
    except OSError as error:
        raise SpecError(f"cannot read {path}: {error.strerror}") from None
    # PowerShell's `pip freeze > requirements.txt` writes UTF-16.
    return data.decode(json.detect_encoding(data), errors="replace")


def locate(root: Path, path: str | Path, named_in: Path) -> Path:
    relative = Path(os.path.relpath((root / path).resolve(), root.resolve()))
    if relative.parts[:1] == ("..",):
        raise SpecError(
            f"{named_in}: {path} is outside the project, where a build cannot read it",
            "move it into the project, or name a version instead, as `pip list --format=freeze` does",
        )
    if not (root / relative).exists():
        raise SpecError(
            f"{named_in}: cannot find {path}",
            f"correct the path; if only the build misses it, add the line `!{relative}` to .dockerignore",
        )
    return relative


def without_comments(text: str) -> str:
    """Each requirement on one line."""
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in text.splitlines())
    return "".join(f"{line}\n" for line in lines if line).replace("\\\n", " ")


def with_includes(root: Path, path: Path) -> dict[Path, str]:
    """The text of this file and of all that it includes."""
    texts, paths = {}, [path]
    for path in paths:
        texts[path] = without_comments(read_text(root, path))
        for name in INCLUDE.findall(texts[path]):
            if "://" in name:
                raise SpecError(f"{path}: tflaunch doesn't download included files", "save the file in the project")
            if (included := locate(root, path.parent / name, path)) not in paths:
                paths.append(included)
    return texts


def local_paths(root: Path, texts: dict[Path, str]) -> list[Path]:
    """The wheels, folders of wheels and packages that these files name."""
    named = [(file, name) for file, text in texts.items() for name in LOCAL.findall(text)]
    return [locate(root, name if (root / name).exists() else file.parent / name, file) for file, name in named]


def words_of(name: str | Path) -> list[str]:
    return re.findall(r"[a-z]+", str(name).lower())


def is_for_training(name: str | Path) -> bool:
    return not any(re.fullmatch(NOT_FOR_TRAINING, word) for word in words_of(name))


def rank(name: str | Path) -> int:
    return min((PREFERRED.index(word) for word in words_of(name) if word in PREFERRED), default=len(PREFERRED))


def choose_file(root: Path, files: list[Path]) -> Path | None:
    if MAIN_FILE in files:
        return MAIN_FILE
    usable = list(filter(is_for_training, files))
    texts = {path: without_comments(read_text(root, path)) for path in usable}
    included = {os.path.normpath(path.parent / name) for path in usable for name in INCLUDE.findall(texts[path])}
    # Any other was most likely compiled from the .in file.
    outer = [path for path in usable if str(path) not in included and (path.suffix != ".in" or usable == [path])]
    best = min(outer or usable, key=rank, default=None)
    if best and len(outer) > 1 and rank(best) == len(PREFERRED):
        raise SpecError(
            f"cannot tell which of {', '.join(map(str, outer))} the image should install",
            f"write a {MAIN_FILE} with a line such as `-r {outer[0]}`",
        )
    return best
