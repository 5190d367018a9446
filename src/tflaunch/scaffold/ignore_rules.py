"""A .dockerignore, read as BuildKit reads it. The Docker SDK's reader ignores case, and lets some ignored files in."""

from __future__ import annotations

import os
import posixpath
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tflaunch.protocol.errors import SpecError

TOKEN = re.compile(r"\*\*/?|\\.|\[(?:\\.|[^]\\])+\]|.", re.DOTALL)
WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
# No pattern can tell a file without a suffix from a folder, so this line stands for one.
ONLY_CODE = "# Only code goes into the image: while this line is here, a file must be executable or match a `!` line."


class Rule(NamedTuple):
    text: str
    lets_in: bool
    # For a path, and for all that lies below one.
    pattern: re.Pattern[str]

    def may_match_below(self, folder: str) -> bool:
        return "**" in self.text or self.text.count("/") > folder.count("/")


class IgnoreRules:
    """The last rule that matches a path, or a folder above it, decides."""

    def __init__(self, text: str) -> None:
        self._is_only_code = ONLY_CODE in text
        self._last_first = []
        for line in (line.strip() for line in reversed(text.splitlines()) if not line.startswith("#")):
            if (path := posixpath.normpath(line.removeprefix("!").strip()).lstrip("/")) not in ("", "."):
                self._last_first.append(Rule(path, line.startswith("!"), _compiled(path)))

    @classmethod
    def read(cls, path: Path) -> IgnoreRules:
        return cls(path.read_text("utf-8-sig", errors="replace"))

    @property
    def hidden_exceptions(self) -> list[str]:
        """Its `!` lines that name something hidden."""
        return [f"!{rule.text}" for rule in self._last_first if rule.lets_in and "/." in f"/{rule.text}"]

    def lets_in(self, path: str, is_plain_file: bool) -> bool:
        by_default = not (self._is_only_code and is_plain_file)
        return next((rule.lets_in for rule in self._last_first if rule.pattern.fullmatch(path)), by_default)

    def may_let_in_below(self, folder: str) -> bool:
        for rule in self._last_first:
            if rule.pattern.fullmatch(folder):
                return rule.lets_in
            if rule.lets_in and rule.may_match_below(folder):
                return True
        return True


def escaped(name: str) -> str:
    """As a rule that matches it. A rule is one line, so a wildcard stands for a line break."""
    return "".join(sign if sign.isprintable() else "?" for sign in re.sub(r"[][*?\\]", r"\\\g<0>", name))


def walk(
    root: Path, rules: Sequence[IgnoreRules], skip: Callable[[Path], bool] = lambda folder: False
) -> Iterator[Path]:
    """The files and folders that all of `rules` let in, the outermost first. Links are not followed."""
    folders = deque([Path()])
    while folders:
        parent = folders.popleft()
        for entry in sorted(os.scandir(root / parent), key=lambda entry: entry.name):
            path, is_folder = parent / entry.name, entry.is_dir(follow_symlinks=False)
            if is_folder and skip(root / path):
                continue
            is_plain_file = not (is_folder or os.access(entry, os.X_OK))
            if all(each.lets_in(str(path), is_plain_file) for each in rules):
                yield path
            if is_folder and all(each.may_let_in_below(str(path)) for each in rules):
                folders.append(path)


def _compiled(text: str) -> re.Pattern[str]:
    def translated(token: str) -> str:
        return token if token[0] == "[" and token[1:] else WILDCARDS.get(token) or re.escape(token[-1])

    try:
        return re.compile("".join(map(translated, TOKEN.findall(text))) + "(/.*)?", re.DOTALL)
    except re.error:
        raise SpecError(f"the line `{text}` of a .dockerignore is not a valid pattern", "correct its [ ]") from None
