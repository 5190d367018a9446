"""One step on all of the replicas, with the result of one device."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tflaunch.inside.compat.model import Mode
from tflaunch.inside.compat.protocols import DatasetIterator, Nest
from tflaunch.inside.replicas import batches, collectives, on_replicas
from tflaunch.inside.replicas.batches import Batch
from tflaunch.inside.replicas.collectives import Change
from tflaunch.inside.replicas.group import Group, Task
from tflaunch.inside.replicas.metrics import MetricResults
from tflaunch.inside.replicas.recipe import Merge, Recipe
from tflaunch.inside.replicas.tracing import Pass, TracedStep
from tflaunch.inside.replicas.xla import CompiledStep


class Outcome(NamedTuple):
    """What one piece of a batch gave for the recipe's variables and logs."""

    share: Any
    values: list[Any]
    logs: list[Any]


class ReplicatedStep:
    """Runs the model's step on each piece of a batch, and merges what the replicas changed differently."""

    def __init__(self, task: Task, recipe: Recipe, *, uses_xla: bool, synchronizes: bool) -> None:
        self.task = task
        self.recipe = recipe
        self.uses_xla = uses_xla
        self.synchronizes = synchronizes
        # Whether some batch norm, as traced, uses only its replica's rows.
        self.has_own_statistics = False
        self.has_run = False
        self.compiled: list[CompiledStep] = []
        self._traced = self._function_of(self._step)
        self._loop: tuple[object, Any] = (None, None)

    def __call__(self, batch: Batch) -> Nest:
        return self._traced(batch.pieces)

    def trace(self, batch: Batch) -> Any:
        """The first trace of the replicas' work, before it is compiled."""
        concrete = self._traced.concrete(batch.pieces)
        return self.compiled[0].concrete if self.uses_xla else concrete

    def repeat(
        self, batch: Batch, logs: Nest, iterator: DatasetIterator, count: int, least_rows: int
    ) -> tuple[Nest, int, Batch | None]:
        """After `batch` gave `logs`, run `count` more steps in one call, or until a batch has too few rows.

        Returns the latest logs, the steps that are left, and the batch that was read and not run.
        """
        step = self._traced.concrete(batch.pieces)
        if self._loop[0] is not step:
            run = functools.partial(_loop, lambda data: step(batches.scatter(self.task.group, data)))
            self._loop = step, tf.function(run, autograph=False)
        logs, left, unused = self._loop[1](iterator, logs, tf.constant(count), tf.constant(least_rows))
        left = int(left)
        return logs, left, Batch(batches.data_of(unused), batch.spec) if left and unused.has_value() else None

    def _function_of(self, step: Callable[[Nest], Nest]) -> TracedStep:
        def compiled(given: Nest) -> Nest:
            self.compiled.append(CompiledStep(TracedStep(step).concrete(Batch(given)), self.task.group.devices))
            return self.compiled[-1](given)

        return TracedStep(compiled if self.uses_xla else step)

    def _step(self, scattered: Nest) -> Nest:
        task, recipe, results = self.task, self.recipe, MetricResults(self.task)

        def make_pass(replica: int) -> Pass:
            piece = batches.piece_of(task.group, scattered, replica)
            return Pass(task, piece, recipe.powers, gathers=recipe.gathers, synchronizes=self.synchronizes)

        def run(current: Pass, step: Callable[[], Nest]) -> Nest:
            old = [variable.read_value() for variable, _ in recipe.merges]
            logs = step()
            self.has_own_statistics |= current.has_own_statistics
            if task.mode is Mode.PREDICT:
                return logs
            return self._merge(current, old, [self._outcome(current, logs)], logs, results)

        with task.adapter.showing_batch_statistics() if self.synchronizes else contextlib.nullcontext():
            outputs = on_replicas.trace(task, make_pass, run, results.replacements, for_xla=self.uses_xla)
        return batches.joined(outputs) if task.mode is Mode.PREDICT else outputs[0]

    def _outcome(self, current: Pass, logs: Nest) -> Outcome:
        assert current.piece
        flat, values = tf.nest.flatten(logs), [variable.read_value() for variable, _ in self.recipe.merges]
        return Outcome(current.piece.share, values, [tf.convert_to_tensor(flat[place]) for place in self.recipe.logs])

    def _merge(
        self, current: Pass, old: list[Any], outcomes: Sequence[Outcome], logs: Nest, results: MetricResults
    ) -> Nest:
        group, recipe, flat = self.task.group, self.recipe, tf.nest.flatten(logs)
        assert current.piece
        new, logged = zip(*(each.values for each in outcomes)), zip(*(each.logs for each in outcomes))
        changes = [Change(was, now, merge) for was, now, (_, merge) in zip(old, new, recipe.merges)]
        places = []
        for (place, merge), log in zip(recipe.logs.items(), logged):
            if log[0].shape.rank and merge is Merge.SUM:  # It has a value for each row.
                flat[place] = collectives.gather(group, batches.concat(log))
            elif log[0].shape.is_fully_defined():
                changes.append(Change(tf.zeros_like(log[0]), log, merge))
                places.append(place)
        values = collectives.merged(group, current.piece.replica, [each.share for each in outcomes], changes)
        for (variable, _), value in zip(recipe.merges, values):
            variable.assign(value, read_value=False)
        for place, value in zip(places, values[len(recipe.merges) :]):
            flat[place] = value
        return (
            tf.nest.pack_sequence_as(logs, results.recomputed(flat)) if current.piece.replica == group.first else None
        )


class Scatter:
    """Cuts batches into pieces, and copies those to the replicas' devices."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._traced = TracedStep(functools.partial(batches.scatter, group))
        self._specs: dict[object, Nest] = {}

    def __call__(self, batch: Batch) -> Batch:
        if batch.pieces or self._group.in_pieces or (batch.rows or 0) < self._group.replicas:
            return batch
        concrete = None if batch.spec is None else self._traced.concrete(batch)
        if concrete and concrete not in self._specs:
            self._specs[concrete] = tf.nest.map_structure(_spec_of, concrete.structured_outputs)
        return batch._replace(pieces=Batch(self._traced(batch), self._specs.get(concrete)))


def _spec_of(part: Nest) -> Nest:
    return None if part is None else tf.type_spec_from_value(part)


def _loop(step: Callable[[Nest], Nest], iterator: DatasetIterator, logs: Nest, count: Any, least_rows: Any) -> Nest:
    def read(left: Any) -> tuple[Any, Any]:
        """The next batch if another step is wanted, and whether it can be run."""
        empty = tf.experimental.Optional.empty(iterator.element_spec)
        with tf.device("/device:CPU:0"):
            optional = tf.cond(left > 0, iterator.get_next_as_optional, lambda: empty)
            fits = tf.cond(
                optional.has_value(), lambda: batches.has_rows(batches.data_of(optional), least_rows), lambda: False
            )
        return optional, fits

    def body(left: Any, _: Nest, optional: Any, __: Any) -> Nest:
        return (left - 1, step(batches.data_of(optional)), *read(left - 1))

    left, logs, unused, _ = tf.while_loop(lambda *state: state[-1], body, (count, logs, *read(count)))
    return logs, left, unused
