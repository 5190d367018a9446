"""The candidate for a batch that runs in pieces: two of them on one device, and then the update."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tflaunch.inside.compat import graphs
from tflaunch.inside.compat.protocols import Nest, Tensor
from tflaunch.inside.replicas import batches, on_replicas, strategy
from tflaunch.inside.replicas.batches import Batch
from tflaunch.inside.replicas.check import observing
from tflaunch.inside.replicas.check.candidate import Candidate, Powers
from tflaunch.inside.replicas.check.observing import Observed
from tflaunch.inside.replicas.check.reference import Reference
from tflaunch.inside.replicas.check.rerun import Rerun
from tflaunch.inside.replicas.check.variables import changed_by_rows, key
from tflaunch.inside.replicas.group import Group
from tflaunch.inside.replicas.metrics import MetricResults
from tflaunch.inside.replicas.tracing import NeedsWholeBatch, Notes, Pass, Turn

PIECES = 2


class InPieces(Candidate):
    def _rerun_for(self, rows: Batch) -> Rerun:
        assert rows.rows
        data, one = batches.cut(rows.data, *batches.bounds(0, PIECES, rows.rows)), tf.constant(1.0)
        return self.rerun(Batch((data, one, None)), one, tf.constant(self.found.powers, tf.float32))

    def _run(self, reference: Reference, powers: Powers) -> list[Observed]:
        whole, rows, start = reference.rows.data, reference.rows.rows, reference.start
        assert rows
        self.trace(reference.rows)

        def run(data: Nest, share: float, totals: Nest) -> Nest:
            given, more = (data, tf.constant(share), totals), (reference.damping, tf.constant(powers, tf.float32))
            start.apply()
            return self.rerun(Batch(given), *more)([given, *more], start.stand_ins)

        seen, totals = [], None
        for number in range(PIECES):
            first, stop = batches.bounds(number, PIECES, rows)
            tensors, gradients = run(data := batches.cut(whole, first, stop), (stop - first) / rows, None)
            totals = gradients if totals is None else batches.added_gradients(totals, gradients)
            changes = {
                name: observing.change_of(each, start.value_of(each))
                for name, each in self._written().items()
                if self._is_judged(each)
            }
            seen.append({**observing.sketches(tensors), **changes})
        seen[0].update(observing.sketches(run(data, 1.0, totals)[0]))
        return self._task.group.agree("check in pieces", seen)[0]

    def _step(self, given: Nest, damping: Tensor, powers: Tensor) -> Nest:
        (data, share, totals), job = given, self._task.job
        task = self._task._replace(group=Group(job, strategy.by_copies(job, self._task.group.devices[:1]), False))
        turn, notes, results = Turn(totals), Notes(damping), MetricResults(task)

        def run(_: Pass, step: Callable[[], Nest]) -> Nest:
            tensors = self._observed(notes, step(), results)
            if turn.is_update:
                parts = sum(each is not None for each in tf.nest.flatten(data, expand_composites=True))
                if changed_by_rows(graphs.current_graph(), parts) & self._variables.optimized:
                    raise NeedsWholeBatch("its update depends on the rows, and not only on their gradients")
                return {name: each for name, each in tensors.items() if name.startswith("gradient")}, {}
            self._refuse_other_use_of_weights(graphs.current_graph(), turn)
            return {name: each for name, each in tensors.items() if not name.startswith("gradient")}, turn.gradients

        def make_pass(replica: int) -> Pass:
            return Pass(task, batches.Piece(data, replica, share), powers, notes=notes, turn=turn)

        with task.adapter.showing_batch_statistics():
            return on_replicas.trace(task, make_pass, run, results.replacements)[0]

    def _refuse_other_use_of_weights(self, graph: Any, turn: Turn) -> None:
        """One small update changes too little for the numbers to show this."""
        weights = {key(each) for each in self._variables.written if each.trainable} & self._variables.optimized
        weights |= {key(self._task.adapter.storage(each)) for each in self._task.adapter.model.trainable_weights}
        handles = {placeholder.name: id(outer) for outer, placeholder in graph.captures}
        operations = graph.get_operations()
        written = {handles.get(each.name) for operation in operations for each in graphs.written_inputs(operation)}
        if not written.isdisjoint(weights | self._variables.optimized):
            raise NeedsWholeBatch("its step changes weights in another way than by one plain call of an optimizer")
        later = operations[turn.update_at or len(operations) :]
        if any(handles.get(each.name) in weights for operation in later for each in operation.inputs):
            raise NeedsWholeBatch("its step uses the weights again after it has updated them")
