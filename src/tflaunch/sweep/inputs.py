"""Whether the files that trials have run or read are still the same."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from tflaunch.protocol.files import expand_path
from tflaunch.protocol.inputs import WRITTEN, fingerprint, log_input


def log_named_files(log: Path, words: Iterable[str]) -> None:
    """The files in a command or variable, as in `--config=a.yaml` or `sh -c 'sh train.sh'`. Python lists the rest."""
    for path in sorted({expand_path(part) for word in words for part in _possible_paths(word) if part}):
        log_input(str(log), path, fingerprint(path))


def _possible_paths(word: str) -> list[str]:
    without_outputs = re.sub(r">+\s*\S+", "", word)
    return [word, word.partition("=")[2], *re.split(r"""[\s=,;|&<'"@()\[\]]+""", without_outputs)]


def changed_files(logs: Mapping[int, Path]) -> dict[int, list[str]]:
    """For each trial that has any. A file that any of the trials wrote is no input."""
    now = functools.cache(fingerprint)
    written: set[str] = set()
    changed: dict[int, set[str]] = {}
    for trial, log in logs.items():
        for path, state in _entries(log):
            if state == WRITTEN:
                written.add(path)
            elif now(path) != state:
                changed.setdefault(trial, set()).add(path)
    return {trial: sorted(paths - written) for trial, paths in changed.items() if paths - written}


def accept_changes(log: Path) -> None:
    """From now on, compare with the files as they are."""
    entries = dict.fromkeys((path, state if state == WRITTEN else fingerprint(path)) for path, state in _entries(log))
    log.write_text("".join(f"{json.dumps(entry)}\n" for entry in entries if entry[1]))


def _entries(log: Path) -> Iterator[tuple[str, str]]:
    with contextlib.suppress(OSError), log.open("rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError):  # The trial may have been killed as it wrote.
                path, state = json.loads(line)
                yield path, state
