"""A training step that takes each replica's rows in pieces, one after another, and updates the weights once.

The model's step is traced twice. The first trace runs for each piece: it returns the gradients, and leaves out the
update. The second is given their totals in place of its own. It runs on two rows, whose results are dropped.
Only the second changes a weight or reaches another replica, so a piece that runs out of memory can be tried again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tflaunch.inside.compat.protocols import Nest, Storage
from tflaunch.inside.microbatches import Microbatches
from tflaunch.inside.notices import script_place
from tflaunch.inside.replicas import batches, on_replicas, whole_batch
from tflaunch.inside.replicas.batches import Batch
from tflaunch.inside.replicas.check.variables import is_random_state
from tflaunch.inside.replicas.group import Task
from tflaunch.inside.replicas.metrics import MetricResults
from tflaunch.inside.replicas.mirrors import Mirrors
from tflaunch.inside.replicas.recipe import Recipe
from tflaunch.inside.replicas.step import Outcome, ReplicatedStep
from tflaunch.inside.replicas.tracing import Pass, TracedStep, Turn
from tflaunch.inside.watch.memory import is_out_of_memory

ROWS_OF_THE_UPDATE = 2


def why_not(task: Task, has_batch_norm: bool) -> str | None:
    """What a check would not show."""
    if has_batch_norm and not task.job.plan.pieces:
        return "batch norm would act on each piece alone, which changes the numbers; to accept that, give a number"
    if len(task.adapter.compiled_losses()) > 1:  # Keras weighs each one's log by what a trace knows of the rows.
        return "the logs of its several losses need the whole batch at once"
    return "its loss or a metric needs the whole batch at once" if whole_batch.mixes_rows(task.adapter) else None


class PiecewiseStep(ReplicatedStep):
    """`state` are the variables that the step writes, apart from the weights and the optimizer's."""

    def __init__(self, task: Task, recipe: Recipe, state: Sequence[Storage], *, uses_xla: bool) -> None:
        # Random state goes on from piece to piece, so that they drop different units.
        self._seeds = list(filter(is_random_state, state))
        self._running = [each for each in state if not is_random_state(each)]
        self._uneven_seeds = [variable for variable, _ in recipe.merges if is_random_state(variable)]
        merges = [pair for pair in recipe.merges if not is_random_state(pair[0])]
        super().__init__(task, recipe._replace(merges=merges), uses_xla=uses_xla, synchronizes=False)
        # By the number of pieces, so that more of them do not make a trace forget how many rows it has.
        self._pieces: dict[int, TracedStep] = {}
        self._add = TracedStep(self._trace_sum)

    def __call__(self, batch: Batch) -> Nest:
        job, adapter, _, group = self.task
        assert batch.rows
        most, microbatches = batch.rows // group.replicas, job.state(Microbatches)
        to_undo = [] if job.plan.pieces else [*self._seeds, *self._running]
        before = [each.read_value() for each in to_undo]
        while True:
            count = min(microbatches.count(job, adapter.model), most)
            if collected := self._collect(batch, count, is_last_try=bool(job.plan.pieces) or count == most):
                break
            _assign(to_undo, before)
            job.state(Mirrors).refresh(to_undo)
            microbatches.needed[adapter.model] = more = min(2 * count, most)
            job.notice(f"{script_place()}: out of memory, so each batch now runs in {more} pieces")
        logs = self._traced(Batch(collected))
        job.state(Mirrors).refresh(self._uneven_seeds)
        return logs

    def _collect(self, batch: Batch, count: int, *, is_last_try: bool) -> Nest:
        """What the update needs, or None if any worker has run out of memory."""
        collected = None
        try:
            collected = self._run_pieces(batch, count)
        except tf.errors.OpError as error:
            if is_last_try or not is_out_of_memory(error):
                raise
        return collected if all(self.task.group.agree("room", collected is not None)) else None

    def _run_pieces(self, batch: Batch, count: int) -> Nest:
        group, rows = self.task.group, batch.rows
        assert rows
        replicas = range(group.first, group.first + len(group.devices))
        if count not in self._pieces:
            self._pieces[count] = self._function_of(self._trace_piece)
        totals, outcomes = None, []
        for turn in range(count):
            bounds = [batches.bounds(each * count + turn, group.replicas * count, rows) for each in replicas]
            given = [
                (batches.cut(batch.data, start, stop), np.array((stop - start) / rows, "f")) for start, stop in bounds
            ]
            gradients, outcome = zip(*self._pieces[count](Batch(given)))
            totals = gradients if totals is None else self._add(Batch((totals, gradients)))
            outcomes.append(outcome)
            del gradients  # Or they would take room from the next piece.
        few = [batches.cut(batch.data, start, min(stop, start + ROWS_OF_THE_UPDATE)) for start, stop in bounds]
        return list(zip(few, totals or (), zip(*outcomes)))

    def _trace_piece(self, given: Nest) -> Nest:
        def make_pass(replica: int) -> Pass:
            data, share = given[replica - self.task.group.first]
            return self._pass(replica, data, share, Turn())

        def run(current: Pass, step: Callable[[], Nest]) -> Nest:
            assert current.turn
            old = [each.read_value() for each in self._running]
            outcome = self._outcome(current, step())
            _assign(self._running, old)
            self.has_own_statistics |= current.has_own_statistics
            return current.turn.gradients, outcome

        return on_replicas.trace(self.task, make_pass, run, (), for_xla=self.uses_xla)

    def _trace_sum(self, given: Nest) -> Nest:
        sums = []
        for device, totals, gradients in zip(self.task.group.devices, *given):
            with tf.device(device):
                sums.append(batches.added_gradients(totals, gradients))
        return tuple(sums)

    def _step(self, given: Nest) -> Nest:
        first, results = self.task.group.first, MetricResults(self.task)

        def make_pass(replica: int) -> Pass:
            data, totals, _ = given[replica - first]
            return self._pass(replica, data, tf.constant(1.0), Turn(totals))

        def run(current: Pass, step: Callable[[], Nest]) -> Nest:
            assert current.piece
            outcomes: Sequence[Outcome] = given[current.piece.replica - first][2]
            old = [variable.read_value() for variable, _ in self.recipe.merges]
            seeds = [each.read_value() for each in self._seeds]
            logs = step()
            _assign(self._seeds, seeds)
            return self._merge(current, old, outcomes, logs, results)

        return on_replicas.trace(self.task, make_pass, run, results.replacements, for_xla=self.uses_xla)[0]

    def _pass(self, replica: int, data: Nest, share: Any, turn: Turn) -> Pass:
        return Pass(self.task, batches.Piece(data, replica, share), self.recipe.powers, turn=turn)


def _assign(variables: Sequence[Storage], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values):
        variable.assign(value, read_value=False)
