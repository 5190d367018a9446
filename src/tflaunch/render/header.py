"""The comment at the top of a rendered file, which holds the command that renders it again."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from tflaunch.render.shell import quoted

HEADER = "# Edit the spec, not this file. Rendered in this folder by: "
# Opening every file would take minutes in a project that holds its data.
SUFFIXES = ("", ".yaml", ".yml", ".sbatch", ".batch", ".slurm", ".slrm", ".sl", ".job", ".sh", ".bash", ".sub")
NOT_SEARCHED = (".git", "node_modules", "site-packages", "__pycache__")
MOST_BYTES = 1 << 16


def header(words: Sequence[str]) -> str:
    return f"{HEADER}{' '.join(map(quoted, words))}\n"


def command_in(text: str) -> list[str]:
    """Its words, or none if the text has no such header."""
    line = next((line for line in text.split("\n")[:2] if line.startswith(HEADER)), "").removeprefix(HEADER)
    words = []
    for word in re.findall(r"""\$'[^']*'|(?:'[^']*'|"[^"]*"|\S)+""", line.strip()):
        if word.startswith("$'"):
            words.append(word[2:-1].encode().decode("unicode_escape").encode("latin-1").decode())
        else:
            words += shlex.split(word)
    return words


def command_of(path: Path) -> list[str]:
    with contextlib.suppress(OSError, ValueError), path.open(encoding="utf-8-sig", errors="replace") as file:
        return command_in(file.read(MOST_BYTES))
    return []


def is_same(first: str, second: str) -> bool:
    """A file that was written from standard output has no -o in its header."""

    def parts(text: str) -> tuple[list[str], str]:
        words = command_in(text)
        rest = words[5:] if words[3:4] == ["-o"] else words[3:]
        return words[:3] + rest, re.sub(f"(?m)^{re.escape(HEADER)}.*", "", text, count=1)

    return parts(first) == parts(second)


def rendered_files(root: Path) -> Iterator[tuple[Path, list[str]]]:
    for parent, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if name not in NOT_SEARCHED)
        for path in (Path(parent, name) for name in sorted(names) if os.path.splitext(name)[1].lower() in SUFFIXES):
            if path.is_file() and not path.is_symlink() and (words := command_of(path))[:2] == ["tflaunch", "render"]:
                yield path, words


def fuller_command(path: Path, text: str) -> str | None:
    """The command that rendered the file at `path`, if it had options that the one which rendered `text` lacks."""
    old, new = command_of(path), command_in(text)
    if old[:3] == new[:3] and _option_names(old) - _option_names(new):
        return shlex.join(old if "-o" in old[3:4] else [*old[:3], "-o", path.name, *old[3:]])
    return None


def deploy_settings(path: Path, target: str) -> list[str]:
    """Each `--set deploy.…` that the file at `path` was rendered with, if that was for this target."""
    words = command_of(path)
    return [each for each in _settings(words) if each.startswith("deploy.")] if words[2:3] == [target] else []


def _settings(words: list[str]) -> list[str]:
    options = itertools.takewhile("--".__ne__, words)
    return [word for before, word in itertools.pairwise(options) if before == "--set"]


def _option_names(words: list[str]) -> set[str]:
    """A --set is known by its key, and the job's command by `--`."""
    options = words[: words.index("--") + 1] if "--" in words else words
    return {each.partition("=")[0] for each in _settings(words)} | {word for word in options if word.startswith("--")}
