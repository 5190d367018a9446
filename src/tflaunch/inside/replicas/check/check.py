"""A step's checks: the one before its first use, and later ones on other rows and weights."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tflaunch.inside.replicas import whole_batch
from tflaunch.inside.replicas.batches import Batch
from tflaunch.inside.replicas.check import kept, rows
from tflaunch.inside.replicas.check.candidate import Candidate, Findings
from tflaunch.inside.replicas.check.in_pieces import InPieces
from tflaunch.inside.replicas.check.reference import NO_ROOM, NoRoom, OneDevice, Reference
from tflaunch.inside.replicas.check.variables import Start, Variables, python_random_state_kept
from tflaunch.inside.replicas.failures import raise_if_final
from tflaunch.inside.replicas.group import Task
from tflaunch.inside.replicas.mirrors import Mirrors
from tflaunch.inside.replicas.recipe import Merge, Recipe


class Verdict(NamedTuple):
    """The best way found to run the step on the replicas.

    It gives other numbers than one device if there is a `difference`, and may do so if there is a `doubt`.
    """

    recipe: Recipe
    difference: str | None
    doubt: str | None
    wrong_logs: Sequence[str] = ()
    open_logs: Sequence[str] = ()

    @property
    def is_clean(self) -> bool:
        return not (self.difference or self.doubt or self.wrong_logs or self.open_logs)


class Check:
    """Making one traces the step for one device, on `count` of the batch's rows. Errors of the step are raised."""

    def __init__(self, task: Task, batch: Batch, count: int) -> None:
        self.count = count
        self._task = task
        self._one_device = OneDevice(task)
        self.rerun = self._one_device.rerun(rows.sample(task.group, batch, count, 0), tf.constant(1.0))
        self.variables = Variables(task, self.rerun.concrete.graph, self._one_device.notes)
        kind = InPieces if task.group.in_pieces else Candidate
        ways = [False] if task.group.in_pieces else whole_batch.ways(task.adapter, task.mode)
        self._candidates = [kind(task, self._one_device, self.variables, way) for way in ways]
        self._best = self._candidates[0]
        self._samples = 0

    @functools.cached_property
    def key(self) -> str:
        group, losses = self._task.group, [bool(loss.layer) for loss in self._one_device.notes.losses]
        ways = [each.gathers for each in self._candidates]
        return kept.digest(self.rerun.concrete, self._task.mode.value, self.count, group.on_gpus, losses, ways)

    def findings(self) -> dict[str, Any]:
        """Of a check that has passed, as plain data."""
        found = self._best.found
        merges = {name: [each.value for each in possible] for name, possible in found.merges.items()}
        return {"gathers": self._best.gathers, "powers": list(found.powers), "merges": merges}

    def go_on_from(self, findings: dict[str, Any]) -> None:
        """Those of an earlier check with this key."""
        (self._best,) = self._candidates = [each for each in self._candidates if each.gathers == findings["gathers"]]
        merges = {name: list(map(Merge, possible)) for name, possible in findings["merges"].items()}
        self._best.found = Findings(tuple(findings["powers"]), set(), has_powers=True, merges=merges)

    def recipe(self) -> Recipe:
        return self._best.recipe()

    def run(self, batch: Batch, counts: Sequence[int]) -> Verdict:
        """Compare both ways on a sample of each of these numbers of rows, and leave every variable as it was."""
        group, mirrors = self._task.group, self._task.job.state(Mirrors)
        assert batch.rows
        if doubt := self._irreversible():
            return self._unchecked(batch, doubt)
        doubts = []
        with contextlib.ExitStack() as stack:
            stack.enter_context(mirrors.stepping())
            if self.rerun.calls_python:
                stack.enter_context(python_random_state_kept())
            start = Start(self._task, self.variables)
            stack.callback(start.restore)
            too_many = math.inf
            for count in counts:
                if count >= too_many:
                    continue
                sample = rows.sample(group, batch, count, self._samples)
                self._samples += 1
                try:
                    doubts.append(_blindness(self._compare(sample, start)))
                except NoRoom:
                    too_many = count
                if self._best.found.difference:
                    break
            if not doubts:
                return self._unchecked(batch, NO_ROOM)
        best, found = self._best, self._best.found
        doubt = doubts[0] if all(doubts) else NO_ROOM if too_many in counts else best.unseen()
        if found.difference and (self.rerun.has_other_noise or doubts[-1]):
            return Verdict(best.recipe(), None, doubts[-1] or "its random numbers cannot be held fixed")
        return Verdict(best.recipe(), found.difference, doubt, sorted(found.wrong_logs), best.open_logs())

    def _unchecked(self, batch: Batch, doubt: str) -> Verdict:
        self._best.trace(rows.sample(self._task.group, batch, self.count, 0))
        return Verdict(self._best.recipe(), None, doubt)

    def _compare(self, sample: Batch, start: Start) -> Reference:
        """A difference counts if it comes again on the same rows with other weights, as one of rounding does not."""
        rerun = self._one_device.rerun(sample, tf.constant(1.0))
        before = copy.deepcopy([each.found for each in self._candidates])
        known = len(self._best.found.wrong_logs)
        reference = Reference(self._task, rerun, sample, self.variables, start)
        self._best = self._examine(reference)
        if self._best.found.difference or len(self._best.found.wrong_logs) > known:
            for candidate, found in zip(self._candidates, before):
                candidate.found = found
            start.shift()
            reference = Reference(self._task, rerun, sample, self.variables, start)
            self._best = self._examine(reference)
        return reference

    def close(self) -> None:
        for traces in (self._one_device, *self._candidates):
            traces.close()

    def _irreversible(self) -> str | None:
        if self.rerun.irreversible:
            return f"its {self.rerun.irreversible} operation cannot be undone"
        return "it changes a variable that it never reads" if self.variables.writes_unknown else None

    def _examine(self, reference: Reference) -> Candidate:
        """Try the candidates until one is right in all, and return the best."""
        tried = []
        for candidate in self._candidates:
            tried.append(candidate)
            try:
                if not (candidate.found.difference or candidate.error):
                    candidate.examine(reference)
            except NoRoom:
                raise
            except Exception as error:
                raise_if_final(self._task, error)
                candidate.error = error
                continue
            found = candidate.found
            is_right = not (found.difference or candidate.error or (found.wrong_logs and not candidate.gathers))
            if is_right or not (candidate.computes_loss or candidate.error):
                break
        best = min(tried, key=_faults)
        if best.error:
            raise best.error
        return best


def _faults(candidate: Candidate) -> tuple[bool, bool, int]:
    found = candidate.found
    return bool(candidate.error), bool(found.difference), 0 if found.difference else len(found.wrong_logs)


def _blindness(reference: Reference) -> str | None:
    if not reference.is_finite:
        return "its results are not finite"
    return None if reference.shows_gradients else "its gradients are zero, or too noisy to compare"
