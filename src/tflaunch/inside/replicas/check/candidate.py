"""One way to run a step on the replicas, and what checks have ruled out for it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Tuple

import numpy as np
import tensorflow as tf

from tflaunch.inside.compat.model import Mode
from tflaunch.inside.compat.protocols import Nest, Storage, Tensor
from tflaunch.inside.replicas import batches, on_replicas, recipe
from tflaunch.inside.replicas.batches import Batch
from tflaunch.inside.replicas.check import observing
from tflaunch.inside.replicas.check.observing import Observed
from tflaunch.inside.replicas.check.reference import OneDevice, Reference, Traces
from tflaunch.inside.replicas.check.rerun import Rerun
from tflaunch.inside.replicas.check.variables import Variables, changed_by_rows, is_random_state, key
from tflaunch.inside.replicas.group import Task
from tflaunch.inside.replicas.metrics import MetricResults
from tflaunch.inside.replicas.mirrors import Mirrors
from tflaunch.inside.replicas.recipe import Merge, Recipe
from tflaunch.inside.replicas.tracing import Notes, Pass

Powers = Tuple[int, ...]
POWERS = (recipe.MEAN, recipe.SUM, recipe.MEAN_PER_ROW)
MERGES = (Merge.MEAN, Merge.SUM, Merge.MAX, Merge.MIN)
MOST_ATTEMPTS = 6


@dataclasses.dataclass
class Findings:
    """`difference` is the first thing that came out wrong, and `wrong_logs` are the logs and metrics that did."""

    powers: Powers
    zero_losses: set[int]
    has_powers: bool = False
    # The merges that still match, for each "variable N" and "log N". The first is the likeliest.
    merges: dict[str, list[Merge]] = dataclasses.field(default_factory=dict)
    difference: str | None = None
    wrong_logs: set[str] = dataclasses.field(default_factory=set)


class Candidate(Traces):
    def __init__(self, task: Task, one_device: OneDevice, variables: Variables, gathers: bool) -> None:
        super().__init__(self._step, relaxes=not task.group.in_pieces)
        self.gathers = gathers
        self.error: Exception | None = None
        self.computes_loss = False
        losses = one_device.notes.losses
        added = {number for number, loss in enumerate(losses) if loss.layer}
        self.found = Findings(tuple(loss.usual_power for loss in losses), added)
        self._task = task
        self._one_device = one_device
        self._variables = variables
        self._raw_logs: list[str] = []
        self._by_rows: set[int] | None = None

    def trace(self, rows: Batch) -> Rerun:
        rerun = self._rerun_for(rows)
        if self._by_rows is None:
            self._by_rows = changed_by_rows(rerun.concrete.graph)
        if not self.found.merges:
            self.found.merges.update({name: list(MERGES) for name in self._raw_logs})
            self.found.merges.update({name: self._possible_merges(each) for name, each in self._written().items()})
        return rerun

    def _rerun_for(self, rows: Batch) -> Rerun:
        return self.rerun(rows, tf.constant(1.0), tf.constant(self.found.powers, tf.float32))

    def examine(self, reference: Reference) -> None:
        seen = self._run(reference, self.found.powers)
        difference = self._first_difference(reference, seen, self.found.powers)
        if difference and not self.found.has_powers and (other := self._other_powers(reference, seen)):
            (self.found.powers, seen), difference = other, None
        self.found.has_powers = True
        self.found.zero_losses -= {
            number for number in self.found.zero_losses if reference.values[f"loss {number}"].any()
        }
        wrong_variable = self._narrow_merges(reference, seen)
        self.found.difference = self.found.difference or difference or wrong_variable

    def recipe(self) -> Recipe:
        chosen = [(each, self._merge_of(name, each)) for name, each in self._written().items()]
        logs = {int(name.split()[1]): each[0] for name, each in self.found.merges.items() if name.startswith("log")}
        return Recipe(self.gathers, self.found.powers, [pair for pair in chosen if pair[1] is not Merge.SAME], logs)

    def unseen(self) -> str | None:
        """What the checks could not tell from a mean or a sum, as it stayed zero."""
        for number in sorted(self.found.zero_losses):
            return f"the loss that the layer {self._one_device.notes.losses[number].layer} adds stayed zero"
        for name, variable in self._written().items():
            merges, weight = self.found.merges[name], self._variables.of_keras.get(key(variable))
            is_declared = weight is not None and self._task.adapter.aggregation_of(weight)
            is_open = merges[0] is not Merge.SAME and {Merge.MEAN, Merge.SUM} <= set(merges)
            if is_open and not (is_declared or key(variable) in self._variables.metrics or "moving_" in variable.name):
                return f"{self._variables.name(variable)} did not change, though the step can change it"
        return None

    def open_logs(self) -> list[str]:
        """The logs that could be a mean or a sum, as they stayed zero."""
        names = [name for name in self._raw_logs if {Merge.MEAN, Merge.SUM} <= set(self.found.merges[name])]
        return sorted({self._one_device.log_names[int(name.split()[1])] for name in names} - self.found.wrong_logs)

    def _step(self, data: Nest, damping: Tensor, powers: Tensor) -> Nest:
        task, results = self._task, MetricResults(self._task)

        def run(current: Pass, step: Callable[[], Nest]) -> Nest:
            logs = step()
            assert current.notes
            if task.mode is Mode.PREDICT:
                return logs
            self.computes_loss = current.notes.computes_loss
            tensors = self._observed(current.notes, logs, results)
            is_first = current.piece and current.piece.replica == task.group.first
            return {name: each for name, each in tensors.items() if is_first or not name.startswith("gradient")}

        scattered = batches.scatter(task.group, data)

        def make_pass(replica: int) -> Pass:
            piece = batches.piece_of(task.group, scattered, replica)
            return Pass(task, piece, powers, gathers=self.gathers, notes=Notes(damping))

        with task.adapter.showing_batch_statistics():
            outputs = on_replicas.trace(task, make_pass, run, results.replacements)
        return [observing.of_outputs(batches.joined(outputs))] if task.mode is Mode.PREDICT else outputs

    def _observed(self, notes: Notes, logs: Nest, results: MetricResults) -> dict[str, Any]:
        tensors = observing.of_pass(notes, logs)
        raw = (f"log {place}" for place, log in enumerate(tf.nest.flatten(logs)) if not results.has(log))
        self._raw_logs = [name for name in raw if name in tensors]
        return tensors

    def _run(self, reference: Reference, powers: Powers) -> list[Observed]:
        """What each replica saw and changed, with nothing merged but the gradients."""
        rerun, mirrors = self.trace(reference.rows), self._task.job.state(Mirrors)
        reference.start.apply()
        arguments = [reference.rows.data, reference.damping, tf.constant(powers, tf.float32)]
        outputs = rerun(arguments, reference.start.stand_ins)
        seen = [observing.sketches(each) for each in outputs]
        for name, variable in self._written().items():
            for observed, copy in zip(seen, mirrors.copies_of(variable)) if self._is_judged(variable) else ():
                observed[name] = observing.change_of(copy, reference.start.value_of(variable))
        return [each for of_worker in self._task.group.agree("check on the replicas", seen) for each in of_worker]

    def _first_difference(self, reference: Reference, seen: list[Observed], powers: Powers) -> str | None:
        notes = self._one_device.notes
        for number, (loss, power) in enumerate(zip(notes.losses, powers)):
            name = f"loss {number}"
            if loss.layer and not reference.matches(name, {power: _weighed(reference, seen, name, power)}):
                return f"the loss that the layer {loss.layer} adds"
        for name in reference.values:
            kind, place = name.split()
            if kind not in ("gradient", "output", "shape"):
                continue
            if not reference.matches(name, {name: np.array(seen[0].get(name, []))}):
                if kind != "gradient":
                    return "an output"
                weight = notes.gradients[int(place)][1]
                return "a gradient" if weight is None else f"the gradient of {self._variables.name(weight)}"
        return None

    def _other_powers(self, reference: Reference, seen: list[Observed]) -> tuple[Powers, list[Observed]] | None:
        """Take each loss as whatever comes nearest to one device's value; failing that, each tape's as a sum."""
        losses, tried = self._one_device.notes.losses, {self.found.powers}
        while len(tried) < MOST_ATTEMPTS:
            nearest = tuple(
                _nearest_power(reference, seen, f"loss {n}", power) for n, power in enumerate(self.found.powers)
            )
            usual = tuple(new if loss.layer else loss.usual_power for loss, new in zip(losses, nearest))
            sums = tuple(new if loss.layer else recipe.SUM for loss, new in zip(losses, nearest))
            if (powers := next((each for each in (nearest, usual, sums) if each not in tried), None)) is None:
                break
            tried.add(powers)
            seen = self._run(reference, powers)
            if not self._first_difference(reference, seen, powers):
                return powers, seen
        return None

    def _narrow_merges(self, reference: Reference, seen: list[Observed]) -> str | None:
        """Keep the merges that give one device's value. Returns a variable for which none does."""
        written, wrong = self._written(), None
        for name, merges in self.found.merges.items():
            if name not in seen[0] or name not in reference.values:
                continue
            if matching := reference.matches(name, {each: _merged(reference, seen, name, each) for each in merges}):
                self.found.merges[name] = matching
            elif name not in written:
                self.found.wrong_logs.add(self._one_device.log_names[int(name.split()[1])])
            elif key(written[name]) in self._variables.metrics:
                self.found.wrong_logs.add(self._variables.metrics[key(written[name])].name)
            else:
                wrong = wrong or f"the new value of {self._variables.name(written[name])}"
        return wrong

    def _written(self) -> dict[str, Storage]:
        return {f"variable {number}": each for number, each in enumerate(self._variables.written)}

    def _is_judged(self, variable: Storage) -> bool:
        is_by_rows = key(variable) in (self._by_rows or ())
        return not is_random_state(variable) and (
            key(variable) not in self._variables.optimized or (is_by_rows and variable.trainable)
        )

    def _possible_merges(self, variable: Storage) -> list[Merge]:
        is_by_rows, weight = key(variable) in (self._by_rows or ()), self._variables.of_keras.get(key(variable))
        if is_random_state(variable):  # tf.random.Generator moves on by the number of rows.
            return [Merge.FIRST if is_by_rows or "StateVar" in variable.name else Merge.SAME]
        if key(variable) in self._variables.optimized or variable.dtype == tf.string or variable.dtype.is_complex:
            return [Merge.SAME]
        declared = weight is not None and self._task.adapter.aggregation_of(weight)
        same = [] if is_by_rows else [Merge.SAME]
        # A metric's count of the rows is a constant where the trace knows how many there are.
        usual = [Merge.SUM, *same] if key(variable) in self._variables.metrics else same
        return list(dict.fromkeys([*usual, *([Merge(declared)] if declared else []), *MERGES]))

    def _merge_of(self, name: str, variable: Storage) -> Merge:
        merges, metrics = self.found.merges[name], self._variables.metrics
        if merges[0] is Merge.SUM and Merge.MEAN in merges and key(variable) in metrics:
            # It stayed zero. If the metric's count is not a sum over the replicas, neither is its total.
            siblings = [
                other for other, each in self._written().items() if metrics.get(key(each)) is metrics[key(variable)]
            ]
            if any(Merge.SUM not in self.found.merges[other] for other in siblings):
                return Merge.MEAN
        return merges[0]


def _weighed(reference: Reference, seen: list[Observed], name: str, power: int) -> Any:
    rows = reference.rows.rows
    assert rows
    shares = np.array([np.diff(batches.bounds(replica, len(seen), rows))[0] / rows for replica in range(len(seen))])
    with np.errstate(all="ignore"):
        return shares**power @ np.array([each[name] for each in seen])


def _nearest_power(reference: Reference, seen: list[Observed], name: str, likeliest: int) -> int:
    return min((likeliest, *POWERS), key=lambda power: reference.distance(name, _weighed(reference, seen, name, power)))


def _merged(reference: Reference, seen: list[Observed], name: str, merge: Merge) -> Any:
    if merge in (Merge.MEAN, Merge.SUM):
        return _weighed(reference, seen, name, recipe.MEAN if merge is Merge.MEAN else recipe.SUM)
    values = np.array([each[name] for each in seen])
    return {Merge.SAME: values, Merge.FIRST: values[0], Merge.MAX: values.max(0), Merge.MIN: values.min(0)}[merge]
