"""A fit's checkpoint file. docs/checkpoints.md describes the format."""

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
VERSION = 1


def load(job: Job, path: Path, *, arrays: bool = True) -> dict[str, Any] | None:
    try:
        with path.open("rb") as file:
            saved = snapshot.read(file, arrays=arrays)
    except FileNotFoundError:
        return None
    except (OSError, zipfile.BadZipFile, ValueError, KeyError, TypeError) as error:
        refuse(job, path, f"it cannot be read ({error})")
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        refuse(job, path, "it is not a tflaunch checkpoint")
    if saved["version"] != VERSION:
        refuse(job, path, f"it has format version {saved['version']}, from a later tflaunch")
    return saved


def save(job: Job, path: Path, contents: dict[str, Any]) -> None:
    try:
        with atomic_write(path) as file:
            snapshot.write(file, {"format": FORMAT, "version": VERSION, **contents})
    except OSError as error:
        # Stopping would lose the very work that a checkpoint is there to keep.
        job.notice(
            f"warning: cannot write {path}: {error.strerror}; training goes on, from an older checkpoint if stopped"
        )


def check_same_model(job: Job, path: Path, saved: dict[str, list[str]], present: dict[str, list[str]]) -> None:
    for aspect, ours in present.items():
        for number, (was, now) in enumerate(itertools.zip_longest(saved[aspect], ours, fillvalue="nothing")):
            if was != now:
                refuse(
                    job, path, f"it is of a different model: number {number} of its {aspect} is {was}, and here {now}"
                )


def refuse(job: Job, path: Path, reason: str) -> NoReturn:
    job.fail(SpecError(f"cannot resume from {path}: {reason}", "move that file away, or use another checkpoint.dir"))
