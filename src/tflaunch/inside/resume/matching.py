"""One fit's hold on a checkpoint: the stored one that it goes on from, or the name of a new one."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tflaunch.inside.cluster.agreeing import agree, is_chief
from tflaunch.inside.job import Job
from tflaunch.inside.resume import format as checkpoint
from tflaunch.inside.resume import recognition
from tflaunch.inside.resume.key import Key
from tflaunch.inside.resume.recognition import Course, Saved, Work
from tflaunch.inside.watch.hooks import watcher_of
from tflaunch.inside.watch.process import Process
from tflaunch.protocol.errors import SpecError
from tflaunch.protocol.messages import listed
from tflaunch.reuse import fingerprint, ledger
from tflaunch.reuse.fingerprint import Change, Log, Present
from tflaunch.reuse.rule import Action, Earlier, decide

CHOICE = (
    "repeat the command with one of these, before the script's name, or set checkpoint.on_change\n"
    "    --resume  uses the checkpoint all the same\n"
    "    --fresh   sets it aside, and starts again"
)
PARTS = {
    "step": "training step",
    "weights": "starting weights",
    "built_weights": "starting weights",
    "outside_variables": "variables outside the model",
    "first_batch": "first batch",
    "validation_step": "validation step",
    "validation_data": "validation data",
    "losses": "losses or metrics",
}


class Outcome(NamedTuple):
    """What the chief tells the workers."""

    name: str = ""
    resumes: bool = False
    differing: Sequence[str] = ()
    # Why the job has to stop and ask.
    doubt: str = ""


class _History:
    """What earlier runs have left. An unclaimed file does not change while the job has the folder."""

    def __init__(self) -> None:
        self.headers: dict[str, dict[str, Any]] = {}
        self.runs: list[Log] | None = None
        self.owners: dict[str, ledger.Owner] = {}
        self.own_log: Log | None = None
        self.present: Present | None = None
        self.turns: collections.Counter[str] = collections.Counter()
        self.is_in_order = True
        self.last_done: str | None = None


class Claim:
    """`epochs` is as far as the fit is to train. Every worker calls `settle`; the rest is for the chief."""

    def __init__(self, job: Job, key: Key, epochs: int) -> None:
        assert job.plan.checkpoint_dir and job.plan.fit_ledger
        self.job, self.key, self.epochs = job, key, epochs
        self.folder, self.ledger = Path(job.plan.checkpoint_dir), Path(job.plan.fit_ledger)
        self.name = ""
        # The values in which the key differs from that of the checkpoint that was taken.
        self.differing: Sequence[str] = ()
        self._history, self._watcher = job.state(_History), watcher_of(job)
        self._after = self._history.last_done
        self._turn = self._take_turn()
        self._watcher.has_trained = True
        self._watcher.note_open_files()
        self._watcher.add((ledger.EPOCHS, str(epochs), None))

    def as_saved(self) -> dict[str, object]:
        extra = {"opaque": self.key.opaque, "reads_files": self.key.reads_files, "after": self._after}
        return {**self._work()._asdict(), "key": dict(self.key.parts), **extra}

    def is_finished(self, header: dict[str, Any]) -> bool:
        return bool(header["finished"] and (header["stopped"] or header["epoch"] == self.epochs))

    def likely(self) -> list[dict[str, Any]]:
        """The headers of the files that may be this fit's, as far as its key is known by now."""
        claimed = set(os.listdir(self.ledger))
        return [header for name, header in self._stored().items() if name not in claimed and self._may_fit(header)]

    def settle(self) -> tuple[Path, bool]:
        """The fit's file, and whether it resumes from that."""
        job, chief = self.job, is_chief(self.job)
        headers = {name: header for name, header in self._stored().items() if self._may_fit(header)} if chief else {}
        claimed = set(os.listdir(self.ledger)) if headers else set()
        names = agree(job, "candidates", [name for name in headers if name not in claimed])[0]
        # Each worker answers for the files that it has read.
        by_worker = agree(job, "changes", [self._changes_since(name) for name in names])
        outcome = Outcome()
        if chief:
            changes = {name: [Change(*c) for each in by_worker for c in each[at]] for at, name in enumerate(names)}
            stored = [self._saved(name, header, changes.get(name)) for name, header in headers.items()]
            outcome = self._choose(stored)
        name, resumes, self.differing, doubt = agree(job, "fit", outcome)[0]
        if doubt:
            job.fail(SpecError(doubt, CHOICE))
        if resumes:
            self._carry(name)
        return self.folder / name, resumes

    def note_saving(self) -> None:
        """The fingerprint so far is the checkpoint's. Raises OSError if that cannot be written."""
        self._watcher.mark((ledger.SAVED, self.name, None))

    def mark_done(self) -> None:
        if self.name:
            self._history.last_done = self.name
            self._mark(self.name)

    def close(self) -> None:
        if self.name:
            with contextlib.suppress(OSError):
                os.truncate(self.ledger / self.name, 0)

    def _choose(self, stored: list[Saved]) -> Outcome:
        on_change, history, work = self.job.plan.on_change, self._history, self._work()
        while found := recognition.recognize(work, stored, is_in_order=history.is_in_order, on_change=on_change):
            path, action = self.folder / found.name, decide(found.earlier, on_change)
            if action is Action.RESUME and self._watcher.header.is_fresh:
                if not found.earlier.is_upgraded:
                    return self._take_new(f"{path} is kept: it is another command's")
                action = Action.SET_ASIDE
            if action is Action.ASK:
                return Outcome(doubt=f"{path} {_doubts(found.earlier)}")
            if action is Action.TRAIN:
                cause = listed(history.headers[found.name]["fit"]["opaque"]) or "input"
                why = _doubts(found.earlier) if found.earlier.unsaved else f"has {cause} that cannot be looked into"
                return self._take_new(f"{path} is kept: it {why}; --resume would use it")
            if self._take(found.name):
                return self._resume(found) if action is Action.RESUME else self._set_aside(found)
            stored = [each._replace(is_taken=True) if each is found else each for each in stored]
        history.is_in_order = False
        self._mark_passed_over()
        return self._take_new(self._why_not(work, stored))

    def _mark_passed_over(self) -> None:
        """A job that keeps its own record, as a tuner does, does not come back to the fits that it has finished."""
        job, marks = self._watcher.header.job, set(os.listdir(self.ledger))
        finished = [
            name
            for name, header in self._stored().items()
            if header["finished"] and marks.isdisjoint((name, name + ledger.DONE_SUFFIX))
        ]
        own = [name for name in finished if (owner := self._owners().get(name)) and owner.log.header.job == job]
        if own and self._course(job) is not Course.REPEATS:
            for name in own:
                if not self._changes_since(name):
                    self._mark(name)

    def _resume(self, found: Saved) -> Outcome:
        path, earlier, headers = self.folder / found.name, found.earlier, self._history.headers
        differing = recognition.differences(self._work(), found.work, only_shared=earlier.is_upgraded)
        if earlier.is_in_doubt:
            self.job.notice(f"warning: {path} {_doubts(earlier)}, and is used as asked")
        elif earlier.is_upgraded:
            self.job.notice(f"warning: {path} is from an earlier tflaunch, so it is not compared with the job's code")
        elif earlier.is_opaque:
            self.job.notice(f"warning: {path} has input that cannot be looked into; if that has changed, use --fresh")
        # The finished fits that came before it go when the job succeeds, even if it now leaves them out.
        self._after = name = headers[found.name]["fit"]["after"]
        while name in headers and not any((self.ledger / (name + end)).exists() for end in ("", ledger.DONE_SUFFIX)):
            if not headers[name]["finished"] or self._seed_of(name) not in (None, self._seed_of(found.name)):
                break
            self._mark(name)
            name = headers[name]["fit"]["after"]
        return Outcome(found.name, True, differing if earlier.changes else ())

    def _seed_of(self, name: str) -> int | None:
        """The runs that have continued one another share it. A file's name alone may have gone to another job."""
        owner = self._owners().get(name)
        return owner and owner.log.header.seed

    def _set_aside(self, found: Saved) -> Outcome:
        path, history = self.folder / found.name, self._history
        place = ledger.set_aside(path, history.owners.get(found.name), self._watcher.header)
        del history.headers[found.name]
        self.job.notice(f"{path} {_doubts(found.earlier)}; it is kept in {place} until the job succeeds")
        return Outcome(found.name)

    def _take_new(self, reason: str | None) -> Outcome:
        used = {*os.listdir(self.ledger), *os.listdir(self.folder)}
        for number in itertools.count():
            if (name := f"fit-{number}.ckpt") not in used and self._take(name):
                break
        if reason:
            kind = "loop" if self.key.is_loop else "fit"
            self.job.notice(f"warning: this {kind} trains from the start, and {reason}", self.name)
        return Outcome(self.name)

    def _why_not(self, work: Work, alike: Sequence[Saved]) -> str | None:
        marks = set(os.listdir(self.ledger))
        others = {
            name: recognition.differences(work, _work_of(header), only_shared=header["is_upgraded"])
            for name, header in self._stored().items()
            if marks.isdisjoint((name, name + ledger.DONE_SUFFIX)) and header["fit"]["is_loop"] == work.is_loop
        }
        if not others:
            return None
        name = min(others, key=lambda name: (sum(map(recognition.rules_out, others[name])), len(others[name])))
        parts = [part for part in others[name] if recognition.rules_out(part)] or others[name]
        why = f"it differs in {listed(dict.fromkeys(map(_described, parts)))}"
        if not parts:
            is_alike = any(each.name == name for each in alike)
            why = (
                "it could be another fit's of this job"
                if is_alike
                else f"it is longer than the {self.epochs} asked for"
            )
        header, owner = self._watcher.header, self._owners().get(name)
        if owner and owner.log.header.program == header.program and parts:
            if owner.log.header.seed != header.seed and self.key.parts["seed"] == "None":
                why += "; it had another random seed, which --resume keeps"
            elif not (any(map(recognition.rules_out, parts)) or self._stored()[name]["finished"]):
                why += "; --resume uses it all the same"
        return f"{self.folder / name} is kept: {why}"

    def _take(self, name: str) -> bool:
        try:
            with open(self.ledger / name, "x") as claim:
                claim.write(str(os.getpid()))
        except FileExistsError:  # Another process or thread of this job was quicker.
            return False
        self.name = name
        (self.ledger / (name + ledger.DONE_SUFFIX)).unlink(missing_ok=True)
        return True

    def _mark(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.ledger / (name + ledger.DONE_SUFFIX)).touch()

    def _take_turn(self) -> tuple[str, int] | None:
        process, pools = self.job.state(Process).name, sys.modules.get("multiprocessing")
        if (
            not process
            or threading.current_thread() is not threading.main_thread()
            or (pools and pools.parent_process())
        ):
            return None
        self._history.turns[process] += 1
        return process, self._history.turns[process] - 1

    def _work(self) -> Work:
        return Work(self.key.parts, self.epochs, self._turn, self.key.callers, self.key.rests_on_code, self.key.is_loop)

    def _stored(self) -> dict[str, dict[str, Any]]:
        """Oldest first, and without the files that this run has begun."""
        headers = self._history.headers
        for name in {path.name for path in self.folder.glob(ledger.CHECKPOINTS)} - {*headers, *os.listdir(self.ledger)}:
            if header := checkpoint.load(self.job, self.folder / name, arrays=False):
                headers[name] = header
        return {name: headers[name] for name in sorted(headers, key=lambda name: (len(name), name))}

    def _may_fit(self, header: dict[str, Any]) -> bool:
        if header["fit"]["is_loop"] != self.key.is_loop or header["epoch"] + bool(header["step"]) > self.epochs:
            return False
        return not any(
            map(recognition.rules_out, recognition.differences(self._work(), _work_of(header), only_shared=True))
        )

    def _saved(self, name: str, header: dict[str, Any], changes: list[Change] | None) -> Saved:
        """`changes` is None for a file that another fit has taken."""
        fit, owner = header["fit"], self._owners().get(name)
        read = owner.log.entries[: owner.until] if owner and changes is not None else []
        written = fingerprint.written_in(read if fit["reads_files"] else ())
        # A dataset's files that the job has made are the work of its code.
        made_data = any(kind == fingerprint.DATA and each in written for kind, each, _ in read)
        read_unseen = self.key.is_fed_by_python and any(each[0] == fingerprint.OPAQUE for each in read)
        earlier = Earlier(
            list(dict.fromkeys(changes or ())),
            self.is_finished(header),
            rests_on_code=fit["rests_on_code"] or self.key.rests_on_code or made_data,
            is_opaque=bool(fit["opaque"] or read_unseen) and not self._watcher.header.is_restart,
            unsaved=header["unsaved"],
            is_upgraded=header["is_upgraded"],
        )
        job = owner.log.header.job if owner else ""
        return Saved(
            name, _work_of(header), earlier, job, self._course(job) if read else Course.REPEATS, changes is None
        )

    def _course(self, job: str) -> Course:
        watcher, logs = self._watcher, [log for log in self._history.runs or () if log.header.job == job]
        written = [
            (name, is_record) for log in logs for kind, name, is_record in log.entries if kind == fingerprint.WROTE
        ]
        records = fingerprint.Written(name for name, is_record in written if is_record)
        own = fingerprint.Written(name for name, _ in written)
        moved_on = (name for name in watcher.read_first if name in own and watcher.has_rewritten(name))
        if any(moved_on) or any(map(own.holds, watcher.passed_over)):
            return Course.CHOOSES
        return (
            Course.SKIPS if any(name in records for name in watcher.looked_at | watcher.read_first) else Course.REPEATS
        )

    def _owners(self) -> dict[str, ledger.Owner]:
        history = self._history
        if history.runs is None:
            chiefs = ledger.chiefs_log(Path(str(self.job.plan.fingerprint_log)))
            history.runs = ledger.read_runs(self.folder, without=chiefs)
            history.owners = ledger.owners(history.runs)
        return history.owners

    def _present(self) -> Present:
        history = self._history
        if not (history.own_log and history.present):
            history.own_log = Log(Path(str(self.job.plan.fingerprint_log)))
            history.present = Present(history.own_log.header, sys.path, self._watcher.variable_now)
        history.present.note(history.own_log.read_more())
        return history.present

    def _logs_for(self, owner: ledger.Owner) -> list[tuple[Log, int]]:
        """This worker's share of the logs of that run, which may have had more workers."""
        plan = self.job.plan
        paths = ledger.workers_logs(owner.log.path)[plan.rank :: len(plan.peers) or 1]
        logs = list(filter(None, (owner.log if path == owner.log.path else Log.open(path) for path in paths)))
        for log in logs:
            log.move_to(self._watcher.project.folder)
        return [(log, owner.until if log is owner.log else len(log.entries)) for log in logs]

    def _changes_since(self, name: str) -> list[Change]:
        if not (owner := self._owners().get(name)):
            header = self._history.headers.get(name)
            return [Change(fingerprint.NO_LOG, "")] if header and not header["is_upgraded"] else []
        present = self._present()
        changes = (change for log, until in self._logs_for(owner) for change in present.changes(log.entries, until))
        return [*present.given_changes(owner.log.header.given), *changes]

    def _carry(self, name: str) -> None:
        """This run goes on from what the earlier one read, so its own fingerprint has that too."""
        if owner := self._owners().get(name):
            for log, until in self._logs_for(owner):
                self._watcher.add(*self._present().carried(log.entries, until))
        if self.name and not self._history.headers[name]["is_upgraded"]:
            with contextlib.suppress(OSError):
                self.note_saving()


def _work_of(header: dict[str, Any]) -> Work:
    return Work(**{name: header["fit"][name] for name in Work._fields})


def _doubts(earlier: Earlier) -> str:
    if earlier.relevant_changes:
        return f"is from before a change to {listed(earlier.relevant_changes)}"
    if earlier.unsaved:
        return f"lacks {listed(f'`{name}`' for name in earlier.unsaved)}, which training changes and cannot be saved"
    return "is from an earlier tflaunch, which did not note the job's code and data"


def _described(part: str) -> str:
    if ": " in part:
        return f"`{part.partition(': ')[2]}`"
    name = part.replace(recognition.CHANCE, "").partition(":")[0]
    return f"its {PARTS.get(name, name)}"
