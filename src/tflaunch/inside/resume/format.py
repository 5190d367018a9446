"""A checkpoint's file. docs/formats.md describes the format."""

from __future__ import annotations

import itertools
import zipfile
from pathlib import Path
from typing import Any, NoReturn

from tflaunch.inside import snapshot
from tflaunch.inside.job import Job
from tflaunch.protocol.errors import SpecError
from tflaunch.protocol.files import atomic_write

FORMAT = "tflaunch-checkpoint"
VERSION = 2
KEYS = {"fit", "epoch", "finished", "variables", "random"}


class _Failures:
    def __init__(self) -> None:
        self.paths: set[Path] = set()


def load(job: Job, path: Path, *, arrays: bool = True) -> dict[str, Any] | None:
    try:
        with path.open("rb") as file:
            saved = snapshot.read(file, arrays=arrays)
    except FileNotFoundError:
        return None
    except (OSError, EOFError, NotImplementedError, zipfile.BadZipFile, ValueError, KeyError, TypeError) as error:
        refuse(job, path, f"it cannot be read ({error})")
    if not isinstance(saved, dict) or saved.get("format") != FORMAT or not isinstance(saved.get("version"), int):
        refuse(job, path, "it is not a tflaunch checkpoint")
    if saved["version"] not in range(1, VERSION + 1):
        refuse(job, path, f"it has format version {saved['version']}, from a later tflaunch")
    if missing := KEYS - saved.keys():
        refuse(job, path, f"it cannot be read (it has no `{min(missing)}`)")
    return {"step": 0, **saved}


def save(job: Job, path: Path, contents: dict[str, Any]) -> None:
    failed = job.state(_Failures).paths
    failed.add(path)
    try:
        with atomic_write(path) as file:
            snapshot.write(file, {"format": FORMAT, "version": VERSION, **contents})
        failed.discard(path)
    except OSError as error:
        # Stopping would lose the very work that a checkpoint is there to keep.
        job.notice(f"warning: cannot write {path}: {error.strerror}; after a stop, the job resumes from an older save")


def was_written(job: Job, path: Path) -> bool:
    """Whether the latest save of this file succeeded."""
    return path not in job.state(_Failures).paths


def first_difference(saved: dict[str, list[str]], present: dict[str, list[str]]) -> str | None:
    for aspect, ours in present.items():
        for number, (was, now) in enumerate(itertools.zip_longest(saved[aspect], ours, fillvalue="nothing")):
            if was != now:
                return f"it is of a different model: number {number} of its {aspect} is {was}, and here {now}"
    return None


def refuse(job: Job, path: Path, reason: str) -> NoReturn:
    job.fail(SpecError(f"cannot resume from {path}: {reason}", "move that file away, or use another checkpoint.dir"))
