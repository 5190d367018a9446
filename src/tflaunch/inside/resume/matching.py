"""Choosing the stored checkpoint that a fit goes on from, or the name of a new one."""

from __future__ import annotations

import contextlib
import itertools
import os
from pathlib import Path
from typing import Any, NamedTuple

from tflaunch.inside.job import Job
from tflaunch.inside.resume import format as checkpoint
from tflaunch.inside.resume.identity import Identity
from tflaunch.protocol.ledger import CHECKPOINTS, DONE_SUFFIX


class Comparison(NamedTuple):
    name: str
    header: dict[str, Any]
    # Each of these rules the checkpoint out.
    differences: list[str]
    # These rule it out only if it is finished.
    doubts: list[str]
    unknown: list[str]

    @property
    def is_usable(self) -> bool:
        return not self.differences and not ((self.doubts or self.unknown) and self.header["finished"])


class _Seen:
    def __init__(self) -> None:
        # An unclaimed file does not change while the job has the folder.
        self.headers: dict[str, dict[str, Any]] = {}
        self.last_done: str | None = None
        self.set_aside: set[str] = set()


class Claim:
    """One fit's hold on a checkpoint's name. `epochs` is as far as it is to train."""

    def __init__(self, job: Job, identity: Identity, epochs: int) -> None:
        assert job.plan.checkpoint_dir and job.plan.fit_ledger
        self.job = job
        self.identity = identity
        self.epochs = epochs
        self.folder, self.ledger = Path(job.plan.checkpoint_dir), Path(job.plan.fit_ledger)
        self.name = ""
        # The callbacks whose settings are not those of the checkpoint that was taken.
        self.changed_callbacks: list[str] = []

    def unclaimed(self, version: int) -> dict[str, dict[str, Any]]:
        """The headers of the files that no fit of this run has taken, oldest first."""
        claimed, stored = {*os.listdir(self.ledger), *self.job.state(_Seen).set_aside}, self.stored()
        return {name: header for name, header in stored.items() if name not in claimed and header["version"] == version}

    def stored(self) -> dict[str, dict[str, Any]]:
        headers = self.job.state(_Seen).headers
        for name in (
            {path.name for path in self.folder.glob(CHECKPOINTS)} - headers.keys() - set(os.listdir(self.ledger))
        ):
            if header := checkpoint.load(self.job, self.folder / name, arrays=False):
                headers[name] = header
        return {name: headers[name] for name in sorted(headers, key=lambda name: (len(name), name))}

    def compare(self) -> list[Comparison]:
        """As far as this fit's identity is known by now."""
        return [self._compare(name, header) for name, header in self.unclaimed(checkpoint.VERSION).items()]

    def take_match(self) -> bool:
        while options := [each for each in self.compare() if not each.differences]:
            best = max(options, key=self._closeness)
            if not best.is_usable:
                break
            if self.take(best.name):
                self._mention(best)
                return True
        return False

    def take_new(self, reason: str | None = None) -> None:
        done = set(os.listdir(self.ledger))
        others = [each for each in self.compare() if each.name + DONE_SUFFIX not in done]
        self.identity.after = self.job.state(_Seen).last_done
        others = [each for each in others if self._is_same_kind(each.header)]
        if others and not reason:
            closest = max(others, key=lambda each: (-len(each.differences), -len(each.doubts), self._closeness(each)))
            differing = _listed(closest.differences or closest.doubts)
            why = f"it differs in {differing}" if differing else f"{_listed(closest.unknown)} cannot be compared"
            reason = f"{self.folder / closest.name} is kept: {why}"
        names = (f"fit-{number}.ckpt" for number in itertools.count())
        next(name for name in names if name not in done and not (self.folder / name).exists() and self.take(name))
        if reason:
            self.job.notice(f"warning: this fit trains from the start, and {reason}", self.name)

    def take(self, name: str) -> bool:
        try:
            with open(self.ledger / name, "x") as claim:
                claim.write(str(os.getpid()))
        except FileExistsError:  # Another process or thread of this job was quicker.
            return False
        self.name = name
        (self.ledger / (name + DONE_SUFFIX)).unlink(missing_ok=True)
        return True

    def set_aside(self, name: str) -> None:
        """Keep this file, and offer it to no later fit."""
        self.job.state(_Seen).set_aside.add(name)

    def _pass_earlier(self, taken: Comparison) -> None:
        """The finished fits that this job ran before that one go when it succeeds, even if it now leaves them out."""
        unclaimed = self.unclaimed(checkpoint.VERSION)
        self.identity.after = name = taken.header["fit"].get("after")
        while header := unclaimed.pop(name, None):
            if header["finished"]:
                self._mark(name)
            name = header["fit"].get("after")

    def mark_done(self) -> None:
        self.job.state(_Seen).last_done = self.name
        self._mark(self.name)

    def _mark(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.ledger / (name + DONE_SUFFIX)).touch()

    def close(self) -> None:
        if self.name:
            with contextlib.suppress(OSError):
                os.truncate(self.ledger / self.name, 0)

    def _compare(self, name: str, header: dict[str, Any]) -> Comparison:
        saved = header["fit"]
        differences = _differing(saved["required"], self.identity.required)
        if not self._is_same_kind(header):
            differences = ["the kind of loop"]
        if header["epoch"] + bool(header["step"]) > self.epochs:
            differences.append(f"its length, which is more than the {self.epochs} asked for")
        doubts = _differing(saved["drawn"], self.identity.drawn)
        return Comparison(name, header, differences, doubts, self.identity.unknown)

    def _is_same_kind(self, header: dict[str, Any]) -> bool:
        return bool(header["fit"]["required"].get("its kind") == self.identity.required.get("its kind"))

    def _closeness(self, option: Comparison) -> tuple[object, ...]:
        """Equal fits of a loop, such as an ensemble's, are told apart by the loop's counter."""
        counters = option.header["fit"]["counters"].items() & self.identity.counters.items()
        return len(counters), option.is_usable, not option.doubts, option.header.get("epochs") == self.epochs

    def _mention(self, taken: Comparison) -> None:
        path = self.folder / taken.name
        self._pass_earlier(taken)
        if taken.doubts:
            cause = ", as it may without a seed" if "its starting weights" in taken.doubts else ""
            self.job.notice(
                f"warning: the unfinished {path} differs in {_listed(taken.doubts)}{cause}; it is resumed, because "
                "everything else matches. To start again, delete it"
            )
        if taken.unknown:
            self.job.notice(
                f"warning: {_listed(taken.unknown)} cannot be compared with the unfinished {path}; it is resumed, "
                "because everything else matches. To start again, delete it"
            )
        ours = self.identity.callbacks
        saved = taken.header["fit"].get("callbacks", ours)
        self.changed_callbacks = sorted(key for key in {*ours, *saved} if ours.get(key) != saved.get(key))
        if names := _listed(sorted({key.split()[0] for key in self.changed_callbacks})):
            self.job.notice(
                f"warning: {path} differs in {names}; a new or changed callback does not see the epochs that were "
                "done, and gets no saved state. To start again, delete the file"
            )


def without_callbacks(saved: dict[str, Any], keys: list[str]) -> dict[str, Any]:
    """What one setting has built up, such as the best value of a monitor, is wrong for another."""
    for part in (saved, saved.get("final", {})):
        for key in keys:
            part.get("callbacks", {}).pop(key, None)
    return saved


def _differing(saved: dict[str, str], ours: dict[str, str]) -> list[str]:
    return [aspect for aspect, digest in ours.items() if saved.get(aspect, digest) != digest]


def _listed(aspects: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(aspects[:-1]), *aspects[-1:]]))
