"""One step on all of the replicas, with the result of one device."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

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
        self._traced = TracedStep(self._compiled_step if uses_xla else self._step)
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

    def _compiled_step(self, scattered: Nest) -> Nest:
        self.compiled.append(CompiledStep(TracedStep(self._step).concrete(Batch(scattered)), self.task.group.devices))
        return self.compiled[-1](scattered)

    def _step(self, scattered: Nest) -> Nest:
        task, recipe, results = self.task, self.recipe, MetricResults(self.task)

        def make_pass(piece: batches.Piece) -> Pass:
            return Pass(task, piece, recipe.powers, gathers=recipe.gathers, synchronizes=self.synchronizes)

        def run(current: Pass, step: Callable[[], Nest]) -> Nest:
            old = [variable.read_value() for variable, _ in recipe.merges]
            logs = step()
            self.has_own_statistics |= current.has_own_statistics
            return logs if task.mode is Mode.PREDICT else self._merge(current, old, logs, results)

        with task.adapter.showing_batch_statistics() if self.synchronizes else contextlib.nullcontext():
            outputs = on_replicas.trace(task, scattered, make_pass, run, results.replacements, for_xla=self.uses_xla)
        return batches.joined(outputs) if task.mode is Mode.PREDICT else outputs[0]

    def _merge(self, current: Pass, old: list[Any], logs: Nest, results: MetricResults) -> Nest:
        group, recipe, flat = self.task.group, self.recipe, tf.nest.flatten(logs)
        assert current.piece
        changes = [Change(was, each.read_value(), merge) for was, (each, merge) in zip(old, recipe.merges)]
        places = []
        for place, merge in recipe.logs.items():
            log = tf.convert_to_tensor(flat[place])
            if log.shape.rank and merge is Merge.SUM:  # It has a value for each row.
                flat[place] = collectives.gather(group, log)
            elif log.shape.is_fully_defined():
                changes.append(Change(tf.zeros_like(log), log, merge))
                places.append(place)
        values = collectives.merged(group, current.piece, changes)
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
        self._replicas = group.replicas
        self._traced = TracedStep(functools.partial(batches.scatter, group))
        self._specs: dict[object, Nest] = {}

    def __call__(self, batch: Batch) -> Batch:
        if batch.pieces or (batch.rows or 0) < self._replicas:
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
