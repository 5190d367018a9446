"""One step on all of the replicas, with the result of one device.

Each replica takes a piece of the batch and weighs its loss by its share of the rows. The gradients are summed, and
then every replica runs the optimizer, undistributed, on its own copy of the variables. So clipping, loss scaling,
averaging and accumulation see what they would see on one device.
"""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator

import tensorflow as tf

from tflaunch.inside.compat import tensorflow as compat
from tflaunch.inside.compat.model import Mode, ModelAdapter
from tflaunch.inside.compat.protocols import Metric, Nest, Variable
from tflaunch.inside.job import Job
from tflaunch.inside.replicas import batches, collectives, tracing
from tflaunch.inside.replicas.batches import Batch, Piece
from tflaunch.inside.replicas.mirrors import Mirrors


class ReplicatedStep(abc.ABC):
    """Cuts the batch, runs `_compute` on each replica, and merges what the replicas changed differently.

    `written` are the ids of the storage that one device's step changes.
    """

    def __init__(self, job: Job, adapter: ModelAdapter, mode: Mode, written: set[int]) -> None:
        self.job = job
        self.adapter = adapter
        self.model = model = adapter.model
        self.training = mode is Mode.TRAIN
        self._changed_weights = [each for each in model.non_trainable_weights if id(adapter.storage(each)) in written]
        self._changed_metrics = [
            metric for metric in model.metrics if any(id(adapter.storage(each)) in written for each in metric.variables)
        ]
        # A step only reads a learning rate, and callbacks expect an ordinary variable there.
        rates = {id(adapter.learning_rate_of(each)) for each in adapter.inner_optimizers()}
        self.variables = [v for v in [*adapter.training_variables(), *model.metrics_variables] if id(v) not in rates]
        self.smallest_piece_run: int | None = None
        self._mirrors: Mirrors
        self._traced = {split: tracing.TracedStep(functools.partial(self._step, split)) for split in (True, False)}

    def __call__(self, batch: Batch, split: bool, mirrors: Mirrors) -> Nest:
        self._mirrors = mirrors
        return self._traced[split](batch)

    @abc.abstractmethod
    def _step(self, split: bool, data: Nest) -> Nest:
        """Call `_run`, and return the step's logs."""

    @abc.abstractmethod
    def _compute(self, piece: Piece, data: Nest) -> Nest:
        """One replica's part. `data` is the whole batch."""

    def _sees_whole_batch(self, metric: Metric) -> bool:
        """Whether each replica feeds all rows to this metric, and so reaches the right state by itself."""
        return False

    def _gradient_combiner(self, piece: Piece) -> Callable[[Nest, Nest], Nest] | None:
        return None

    def _run(self, split: bool, data: Nest) -> Nest:
        graph = tf.compat.v1.get_default_graph()
        if graph.seed is not None:  # Else seeded workers would all draw the same noise from tf.random.
            graph.seed += self.job.plan.rank
        return self._mirrors.strategy.run(lambda: self._on_replica(data, split))

    def _on_replica(self, data: Nest, split: bool) -> Nest:
        index = _replica_index()
        piece = batches.piece_of(data, index, self._mirrors.strategy.num_replicas_in_sync, split)
        factors = {"mean": piece.share, "sum": float(split or not index), "only_first_replica": float(not index)}
        with tracing.on_replica(self.job, index if split else 0, self._gradient_combiner(piece)):
            changes = [(each, tf.identity(each.value), factors[rule]) for each, rule in self._merge_rules()]
            logs = self._compute(piece, data)
            collectives.merge_changes(changes)
        return logs

    def _merge_rules(self) -> list[tuple[Variable, str]]:
        """The variables that replicas change differently, and how those changes combine."""
        rules = {id(w): (w, "mean" if w.aggregation == "none" else w.aggregation) for w in self._changed_weights}
        for metric in self._changed_metrics:
            if not self._sees_whole_batch(metric):
                rules.update({id(variable): (variable, "sum") for variable in metric.variables})
        return list(rules.values())

    @contextlib.contextmanager
    def _on_own_copies(self) -> Iterator[None]:
        """Within this there is no strategy, and the model's variables are this replica's."""
        # Replicas are traced one at a time, and without a strategy nothing hands over to another.
        with self._mirrors.ordinary(_replica_index() % len(self._mirrors.devices)), compat.without_strategy():
            yield


def _replica_index() -> int:
    return int(tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group))
