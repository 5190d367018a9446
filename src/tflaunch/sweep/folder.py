"""A sweep's folder: what the sweep was, each trial's result, and whether a second run may go on from them."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from tflaunch.protocol.errors import SpecError, TryLater
from tflaunch.protocol.files import atomic_write, lock
from tflaunch.protocol.ledger import CHECKPOINTS
from tflaunch.protocol.messages import counted
from tflaunch.report.results import Result
from tflaunch.spec.sweep import Sweep, Trial
from tflaunch.sweep import inputs

T = TypeVar("T")
LOG, INPUTS, RESULT = "log", "inputs.jsonl", "result.json"
TRIAL_FILES = (RESULT, LOG, INPUTS, "run.json", "report.html")
WORKING_FOLDER = "the working folder"
RESULTS_JSON, RESULTS_CSV, PAGE = "results.json", "results.csv", "sweep.html"
# The trials of a sweep that was just killed take a moment to let go.
LOCK_PATIENCE_S = 3.0
START_AGAIN = (
    "repeat the command with one of these, before the script's name\n    --fresh       deletes those results and "
    "runs every trial again\n    --report DIR  leaves them, and puts this sweep in another folder"
)


class Identity(Struct, frozen=True, kw_only=True):
    """sweep.json"""

    version: Literal[1] = 1
    id: Annotated[str, Meta(pattern="^[0-9a-f]{8}$")]
    over: list[tuple[str, tuple[str, ...]]]
    # Of the command, the spec and so on, by what a message calls them. They may hold secrets.
    hashes: dict[str, str]
    checkpoint_dir: str | None


class SweepFolder:
    def __init__(self, path: Path, sweep: Sweep, parts: Mapping[str, Any], checkpoint_dir: str | None) -> None:
        """`parts` are what makes it the same sweep, beside its values and its code."""
        self.path = path
        self.sweep = sweep
        hashes = {
            name: hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest() for name, part in parts.items()
        }
        self.identity = Identity(
            id=os.urandom(4).hex(), over=list(sweep.over.items()), hashes=hashes, checkpoint_dir=checkpoint_dir
        )
        self._checkpoint_dir, self._working_folder = checkpoint_dir, hashes[WORKING_FOLDER]
        self.results = [Result(trial=number, values=sweep.trial(number).values) for number in range(sweep.size)]

    def of(self, trial: int) -> Path:
        return self.path / Trial(trial, {}).folder

    @property
    def checkpoints(self) -> Path | None:
        return _checkpoints_of(self.identity)

    def has_checkpoint(self, trial: int) -> bool:
        return bool(self.checkpoints and any((self.checkpoints / self.of(trial).name).glob(CHECKPOINTS)))

    def open(self, *, fresh: bool, resume: bool) -> None:
        """Take the folder until this process and its trials have ended, and read the results that still count."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.suppress(OSError):  # Some network file systems cannot lock a folder, yet work.
            if not lock(os.open(self.path, os.O_RDONLY), patience_s=LOCK_PATIENCE_S):
                raise TryLater(f"another sweep is using {self.path}", "stop it, or give this one its own --report DIR")
        earlier = _read(self.path / "sweep.json", Identity)
        if earlier and not fresh:
            self._go_on_from(earlier, resume)
        elif fresh:
            self._delete(earlier)
        elif (self.path / "sweep.json").exists():
            raise SpecError(f"{self.path / 'sweep.json'} is damaged, or from a later tflaunch", START_AGAIN)
        elif found := self._files_it_would_replace():
            raise SpecError(f"{os.path.relpath(self.path)} has {listed(found)}, which no sweep wrote", START_AGAIN)
        write_json(self.path / "sweep.json", self.identity)

    def save(self, result: Result) -> None:
        self.results[result.trial] = result
        write_json(self.of(result.trial) / RESULT, result)

    def remove_empty_checkpoint_folders(self) -> None:
        for folder in [*self.checkpoints.glob("trial-*"), self.checkpoints] if self.checkpoints else []:
            with contextlib.suppress(OSError):
                folder.rmdir()

    def changed_files(self) -> dict[int, list[str]]:
        return inputs.changed_files({each.trial: self.of(each.trial) / INPUTS for each in self.results})

    def _files_it_would_replace(self) -> list[str]:
        patterns = RESULTS_JSON, RESULTS_CSV, PAGE, f"trial-*/{RESULT}", f"trial-*/{LOG}"
        return sorted(str(path.relative_to(self.path)) for pattern in patterns for path in self.path.glob(pattern))

    def _go_on_from(self, earlier: Identity, resume: bool) -> None:
        now, self.identity = self.identity, earlier
        found = (_read(path, Result) for path in self.path.glob(f"trial-*/{RESULT}"))
        # A sweep that was killed has left its trials as running.
        stored = {
            each.trial: replace(each, state="stopped") if each.state == "running" else each for each in found if each
        }
        kept = {trial for trial, each in stored.items() if each.state == "succeeded" or self.has_checkpoint(trial)}
        files = inputs.changed_files({trial: self.of(trial) / INPUTS for trial in stored})
        parts = [name for name, digest in now.hashes.items() if earlier.hashes.get(name) != digest]
        paths = sorted({os.path.relpath(path) for each in files.values() for path in each})
        changes = [*["the values"] * (earlier.over != now.over), *parts, *paths]
        if changes and all(each.state == "failed" for each in stored.values()) and not kept:
            self._delete(earlier)
            self.identity = now
            return
        moved = [trial for trial in kept if not self._still_fits(stored[trial])]
        if changes and (moved or not resume):
            raise SpecError(
                f"{os.path.relpath(self.path)} has {counted(len(stored), 'trial')} "
                f"from before a change to {listed(changes)}",
                f"{START_AGAIN}\n"
                + (
                    f"  --resume cannot keep them, as trial {min(moved)} would have other values; "
                    "trials keep their numbers if you add values at the end of the first list"
                    if moved
                    else "    --resume      keeps them, marks those that are outdated, and runs the rest"
                ),
            )
        for result in stored.values():
            if not self._still_fits(result):
                self._delete_trial(self.of(result.trial))
            elif result.trial in kept and (parts or result.trial in files):
                self.save(replace(result, outdated=True))
            else:
                self.results[result.trial] = result
        for trial in (trial for trial in files if self.of(trial).exists()):
            inputs.accept_changes(self.of(trial) / INPUTS)
        self.identity = replace(now, id=earlier.id)

    def _still_fits(self, result: Result) -> bool:
        return 0 <= result.trial < len(self.results) and self.results[result.trial].values == result.values

    def _delete(self, earlier: Identity | None) -> None:
        for folder in filter(Path.is_dir, list(self.path.glob("trial-*"))):
            self._delete_trial(folder)
        # In a copy of a project, the path that `earlier` holds leads to the original's checkpoints.
        checkpoints = earlier and _checkpoints_of(replace(earlier, checkpoint_dir=self._checkpoint_dir))
        if earlier and checkpoints:
            is_copy = earlier.hashes.get(WORKING_FOLDER) != self._working_folder
            if not is_copy or checkpoints.resolve().is_relative_to(Path.cwd()):
                shutil.rmtree(checkpoints, ignore_errors=True)

    def _delete_trial(self, folder: Path) -> None:
        """Only tflaunch's own files."""
        for name in TRIAL_FILES:
            (folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            folder.rmdir()


def _checkpoints_of(identity: Identity) -> Path | None:
    """With the sweep's id in the name, a new sweep never finds an old one's checkpoints."""
    return Path(identity.checkpoint_dir, f"sweep-{identity.id}") if identity.checkpoint_dir else None


def listed(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def _read(path: Path, kind: type[T]) -> T | None:
    with contextlib.suppress(OSError, ValueError):
        return msgspec.convert(json.loads(path.read_bytes()), kind)
    return None


def write_json(path: Path, value: object) -> None:
    # Python's encoder, as values and paths need not be UTF-8.
    with atomic_write(path) as file:
        file.write(json.dumps(msgspec.to_builtins(value), indent=2).encode() + b"\n")
