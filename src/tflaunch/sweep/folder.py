"""A sweep's folder: what the sweep was, each trial's result, and whether a second run may go on from them."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tflaunch.launch.checkpoints.fingerprint import header_for, new_salt, restarts
from tflaunch.launch.target import Target
from tflaunch.protocol.errors import SpecError, TryLater
from tflaunch.protocol.files import atomic_write, expand_path, take_folder
from tflaunch.protocol.messages import counted, listed, say
from tflaunch.report.results import Result
from tflaunch.reuse.fingerprint import GIVEN, Change, Entry, Log
from tflaunch.reuse.ledger import CHECKPOINTS
from tflaunch.reuse.rule import Action, Earlier, decide
from tflaunch.reuse.shared_files import KEPT_FILES, Writers
from tflaunch.spec.load import LoadedSpec
from tflaunch.spec.section import as_document
from tflaunch.spec.sweep import Trial
from tflaunch.sweep.changes import FINGERPRINT, Trials
from tflaunch.sweep.identity import INPUTS_OF_1, Identity, entries_of_1, read_identity

LOG, RESULT, IDENTITY, SET_ASIDE = "log", "result.json", "sweep.json", "set-aside"
TRIAL_FILES = (RESULT, LOG, FINGERPRINT, INPUTS_OF_1, "run.json", "report.html", KEPT_FILES)
RESULTS_JSON, RESULTS_CSV, PAGE = "results.json", "results.csv", "sweep.html"
START_AGAIN = (
    "repeat the command with one of these, before the script's name\n    --fresh       sets those results aside, and "
    "runs every trial again\n    --report DIR  leaves them, and puts this sweep in another folder"
)


class SweepFolder:
    def __init__(self, loaded: LoadedSpec, target: Target, environ: Mapping[str, str], search: Sequence[str]) -> None:
        """`search` is the import path of the trials' Python, where that is known."""
        self._loaded, self._target, self._environ, self._search = loaded, target, environ, search
        spec = loaded.spec
        self.path, self.sweep = Path(expand_path(spec.report.dir or "")), spec.sweep
        self._checkpoint_dir = spec.checkpoint.dir and expand_path(spec.checkpoint.dir)
        self._is_restart = False
        self._set_identity(os.urandom(4).hex(), new_salt())
        self.results = [
            Result(trial=number, values=spec.sweep.trial(number).values) for number in range(spec.sweep.size)
        ]

    def of(self, trial: int) -> Path:
        return self.path / Trial(trial, {}).folder

    @property
    def checkpoints(self) -> Path | None:
        """With the sweep's id in the name, a new sweep never finds an old one's checkpoints."""
        return Path(self._checkpoint_dir, f"sweep-{self.identity.id}") if self._checkpoint_dir else None

    def has_checkpoint(self, trial: int) -> bool:
        return bool(self.checkpoints and any((self.checkpoints / self.of(trial).name).glob(CHECKPOINTS)))

    def environ_of(self, trial: int) -> dict[str, str]:
        fill = self.sweep.trial(trial).fill if trial < self.sweep.size else str
        return {**self._environ, **{name: fill(value) for name, value in self._loaded.spec.env.items()}}

    def open(self) -> None:
        """Take the folder until this process and its trials have ended, and read the results that still count."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if not take_folder(self.path):
            raise TryLater(f"another sweep is using {self.path}", "stop it, or give this one its own --report DIR")
        earlier, is_upgraded = read_identity(self.path / IDENTITY, self.identity, self._as_version_1())
        self._is_restart = bool(earlier and restarts(self.header, earlier.submission, self._environ))
        if self._loaded.fresh and not self._is_restart:  # A scheduler's restart repeats the flag too.
            self._set_aside(earlier)
        elif earlier:
            self._go_on_from(earlier, is_upgraded)
        elif (self.path / IDENTITY).exists():
            raise SpecError(f"{self.path / IDENTITY} is damaged, or from a later tflaunch", START_AGAIN)
        elif found := self._files_it_would_replace():
            raise SpecError(f"{os.path.relpath(self.path)} has {listed(found)}, which no sweep wrote", START_AGAIN)
        write_json(self.path / IDENTITY, self.identity)
        Writers.start(self.path, self.header, goes_on=any(each.state != "not started" for each in self.results))

    def save(self, result: Result) -> None:
        self.results[result.trial] = result
        write_json(self.of(result.trial) / RESULT, result)

    def tidy(self) -> None:
        """Remove the empty folders of checkpoints and, once every trial has succeeded, what was set aside."""
        for folder in [*self.checkpoints.glob("trial-*"), self.checkpoints] if self.checkpoints else []:
            with contextlib.suppress(OSError):
                folder.rmdir()
        if all(result.state == "succeeded" for result in self.results):
            for aside in self.path.glob(f"{SET_ASIDE}/*"):
                earlier, _ = read_identity(aside / IDENTITY, self.identity, self._as_version_1())
                if earlier and self._checkpoint_dir and not self._belongs_to_original(earlier):
                    shutil.rmtree(Path(self._checkpoint_dir, f"sweep-{earlier.id}"), ignore_errors=True)
            shutil.rmtree(self.path / SET_ASIDE, ignore_errors=True)

    def changes(self) -> dict[int, list[Change]]:
        """For each trial that has any."""
        begun = [result.trial for result in self.results if result.state != "not started"]
        trials = self._trials(begun)
        return {trial: changes for trial in begun if (changes := trials.changes(trial))}

    def _set_identity(self, id: str, salt: str) -> None:
        self.header = header_for(self._loaded.spec, self._target, self._environ, salt)._replace(
            is_restart=self._is_restart
        )
        over, given = list(self.sweep.over.items()), self.header.given
        self.identity = Identity(
            id=id,
            over=over,
            salt=salt,
            given=given,
            place=str(self.path),
            checkpoint_dir=self._checkpoint_dir,
            submission=self.header.submission,
        )

    def _as_version_1(self) -> dict[str, object]:
        spec = replace(self._loaded.spec, checkpoint=replace(self._loaded.spec.checkpoint, on_change="stop"))
        kept = {key: value for key, value in as_document(spec).items() if key not in ("sweep", "report", "deploy")}
        return {"the command": self._target.arguments, "the spec": kept, "the working folder": os.getcwd()}

    def _trials(self, numbers: Iterable[int]) -> Trials:
        entries: dict[int, list[Entry]] = {}
        for trial in numbers:
            if log := Log.open(self.of(trial) / FINGERPRINT):
                log.move_to(self.header.folder)
            entries[trial] = log.entries if log else entries_of_1(self.of(trial), self.header)
        return Trials(self.header, self._search, entries, {trial: self.environ_of(trial) for trial in entries})

    def _files_it_would_replace(self) -> list[str]:
        patterns = RESULTS_JSON, RESULTS_CSV, PAGE, f"trial-*/{RESULT}", f"trial-*/{LOG}", SET_ASIDE
        return sorted(str(path.relative_to(self.path)) for pattern in patterns for path in self.path.glob(pattern))

    def _belongs_to_original(self, earlier: Identity) -> bool:
        """Whether this folder is a copy, and those checkpoints lie where the original looks for its own."""
        is_copy = earlier.place != str(self.path) and (not earlier.place or Path(earlier.place, IDENTITY).exists())
        return is_copy and earlier.checkpoint_dir == self._checkpoint_dir

    def _go_on_from(self, earlier: Identity, is_upgraded: bool) -> None:
        new_id = self.identity.id
        self._set_identity(new_id if earlier.place and self._belongs_to_original(earlier) else earlier.id, earlier.salt)
        stored = self._stored_results()
        kept = [trial for trial, each in stored.items() if each.state == "succeeded" or self.has_checkpoint(trial)]
        trials, on_change = self._trials(stored), self._loaded.spec.checkpoint.on_change
        given = trials.present.given_changes(earlier.given)
        changes = {trial: [*given, *trials.changes(trial)] for trial in kept}
        values = [Change(GIVEN, "values")] if earlier.over != self.identity.over else []
        is_finished = len(stored) == self.sweep.size and all(each.state == "succeeded" for each in stored.values())
        whole = Earlier(
            [*values, *dict.fromkeys(c for each in changes.values() for c in each)],
            is_finished,
            is_upgraded=is_upgraded,
        )
        moved = [trial for trial in kept if not self._still_fits(stored[trial])]
        action = decide(whole, on_change) if kept else Action.RESUME
        if action is Action.SET_ASIDE:
            self._set_aside(earlier)
            self._set_identity(new_id, earlier.salt)
            return
        if action is Action.ASK or moved:
            raise self._refusal(len(stored), whole, moved)
        for trial, result in stored.items():
            work = Earlier(is_finished=result.state == "succeeded", is_opaque=trials.is_opaque(trial))
            if not self._still_fits(result):
                self._move_trial(self.of(trial), None)
            elif decide(work, on_change) is Action.TRAIN:
                say(f"warning: trial {trial} runs again, as its input cannot be looked into; --resume would keep it")
            elif changes.get(trial):
                self.save(replace(result, outdated=True))
                trials.rewrite_fingerprint(trial, self.of(trial))
            else:
                self.results[trial] = result

    def _refusal(self, count: int, earlier: Earlier, moved: list[int]) -> SpecError:
        cause = "an earlier tflaunch, which did not note all that they read"
        if earlier.changes:
            cause = f"before a change to {listed(sorted(map(str, earlier.changes)))}"
        choice = "    --resume      keeps them, marks those that are outdated, and runs the rest"
        if moved:
            choice = (
                f"  --resume cannot keep them, as trial {min(moved)} would have other values; "
                "trials keep their numbers if you add values at the end of the first list"
            )
        return SpecError(
            f"{os.path.relpath(self.path)} has {counted(count, 'trial')} from {cause}", f"{START_AGAIN}\n{choice}"
        )

    def _stored_results(self) -> dict[int, Result]:
        stored = {}
        for path in self.path.glob(f"trial-*/{RESULT}"):
            with contextlib.suppress(OSError, ValueError):
                result = msgspec.convert(json.loads(path.read_bytes()), Result)
                # A sweep that was killed has left its trials as running.
                stored[result.trial] = replace(result, state="stopped") if result.state == "running" else result
        return dict(sorted(stored.items()))

    def _still_fits(self, result: Result) -> bool:
        return 0 <= result.trial < len(self.results) and self.results[result.trial].values == result.values

    def _set_aside(self, earlier: Identity | None) -> None:
        """Into a folder that can serve as a sweep's. Its checkpoints stay where they are."""
        aside = self.path / SET_ASIDE / (earlier.id if earlier else self.identity.id)
        for folder in filter(Path.is_dir, list(self.path.glob("trial-*"))):
            self._move_trial(folder, aside / folder.name)
        for name in (RESULTS_JSON, RESULTS_CSV, PAGE, IDENTITY):
            _move(self.path / name, aside)
        if aside.exists():
            say(f"the earlier results are kept in {os.path.relpath(aside)} until every trial has succeeded")

    def _move_trial(self, folder: Path, to: Path | None) -> None:
        """Only tflaunch's own files. With nowhere to go, they are deleted."""
        if not to:
            shutil.rmtree(folder / KEPT_FILES, ignore_errors=True)
        for name in TRIAL_FILES:
            _move(folder / name, to) if to else (folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            folder.rmdir()


def _move(path: Path, folder: Path) -> None:
    if path.exists():
        folder.mkdir(0o700, parents=True, exist_ok=True)
        path.rename(folder / path.name)


def write_json(path: Path, value: object) -> None:
    # Python's encoder, as values and paths need not be UTF-8.
    with atomic_write(path) as file:
        file.write(json.dumps(msgspec.to_builtins(value), indent=2).encode() + b"\n")
