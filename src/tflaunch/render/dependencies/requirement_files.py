"""pip's requirements files, with all that they include."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from tflaunch.protocol.errors import SpecError
from tflaunch.render.dependencies.model import Dependencies, parse_entry
from tflaunch.render.dependencies.packages import add_package

URL = re.compile(r"(?!file:)[\w+]+://")
# `.`, `./libs/x[gpu]`, `wheels/x.whl`, `file:.` or `x @ file:///y`, each perhaps with a marker.
LOCAL = re.compile(
    r"(?:(?:[\w.-]+\s*(?:\[(?P<named_extras>.*?)\])?\s*@\s*)?file:(?://)?|(?=\.|[^\s@;\[]*(?:/|\.whl|\.tar\.gz)))"
    r"(?P<path>[^\[;#]+?)(?:#egg=[\w.-]+)?(?:\[(?P<extras>.*?)\])?\s*(?:;(?P<marker>.*))?"
)
SHORT = {"-r": "--requirement", "-c": "--constraint", "-e": "--editable", "-f": "--find-links", "-i": "--index-url"}
PASSED_ON = (
    *("--index-url", "--extra-index-url", "--trusted-host", "--find-links", "--no-index"),
    *("--pre", "--prefer-binary", "--only-binary", "--no-binary", "--use-feature"),
)


def add_file(found: Dependencies, path: Path, constraints: bool = False, including: tuple[Path, ...] = ()) -> None:
    if path in including:
        raise SpecError(f"{including[-1]} includes {path}, which leads back to it", "remove one of the -r lines")
    for place, line in _lines(found.read(path), path):
        if not (option := re.fullmatch(r"(-\w|--[\w-]+)[\s=]*(.*)", line)):
            _add_requirement(found, line, place, constraints)
            continue
        name, value = SHORT.get(option[1], option[1]), option[2].strip("'\"")
        if name in ("--requirement", "--constraint"):
            if URL.match(value):
                raise SpecError(f"{place}: tflaunch doesn't download included files", "save the file in the project")
            included = found.locate(path.parent / value, place)
            add_file(found, included, name == "--constraint", (*including, path))
        elif name == "--editable":
            _add_requirement(found, value if URL.match(value) or LOCAL.fullmatch(value) else f"./{value}", place, False)
        elif name == "--find-links" and not URL.match(value):
            beside = path.parent / value
            found.archives.append(found.locate(beside if (found.root / beside).exists() else value, place))
            found.options.append(shlex.join([name, str(found.archives[-1])]))
        elif name in PASSED_ON:
            found.options.append(line)
        elif name != "--require-hashes":
            raise SpecError(f"{place}: pip takes no option {name} in a requirements file", "remove it")


def _lines(text: str, path: Path) -> Iterator[tuple[str, str]]:
    """Each line with its place, without its comment, and joined to the next where it ends in a backslash."""
    joined, start = "", 1
    for number, line in enumerate([*text.splitlines(), ""], 1):
        joined += re.sub(r"(^|\s)#.*", "", line).rstrip()
        if joined.endswith("\\"):
            joined = joined[:-1]
            continue
        if joined.strip():
            yield f"{path}:{start}", joined.strip()
        joined, start = "", number + 1


def _add_requirement(found: Dependencies, line: str, place: str, constraint: bool) -> None:
    text, *options = re.split(r"\s+(?=--)", line)
    if URL.match(text):
        # A wheel's file name says what it holds, and that may be TensorFlow.
        if not (wheel := re.search(r"/(\w+)-[^/]+\.whl", text)):
            found.links.append(line)
            return
        text = f"{wheel[1]} @ {text}"
    if not (local := LOCAL.fullmatch(text)):
        (found.constraints if constraint else found.requirements).append(parse_entry(text, place, " ".join(options)))
    elif not local["marker"] or parse_entry(f"local;{local['marker']}", place).applies():
        path = found.locate(local["path"], place)
        if (found.root / path).is_dir():
            add_package(found, path, re.findall(r"[\w.-]+", local["extras"] or local["named_extras"] or ""), place)
        else:
            found.archives.append(path)
            found.links.append(" ".join([f"./{path}", *options]))
