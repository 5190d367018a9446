"""A model's train, test or predict function, with what tflaunch has traced for it."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from tflaunch.inside.compat.model import Mode, ModelAdapter
from tflaunch.inside.compat.protocols import Nest
from tflaunch.inside.replicas.batches import Batch
from tflaunch.inside.replicas.checked_step import CheckedStep
from tflaunch.inside.replicas.safety import Obstacle
from tflaunch.inside.replicas.tracing import TracedStep


class StepFunction:
    """The model keeps this in place of Keras's function, `plain`. So `compile` drops the traces together with that."""

    def __init__(self, adapter: ModelAdapter, mode: Mode, plain: Callable[[object], Nest]) -> None:
        self.adapter = adapter
        self.mode = mode
        self.plain = plain
        # By whether the call is part of a fit, as validation has other replicas and rules than `evaluate` alone.
        self.replicated: dict[bool, CheckedStep | Obstacle] = {}
        # Whether `memory.microbatch` has been tried, and refused.
        self.runs_whole = False
        self._for_one_batch: TracedStep | None = None

    def on_one_device(self, batch: Batch) -> Nest:
        """Run a batch that has already been taken from Keras's iterator."""
        if batch.spec is None:
            return self.plain([batch.data] if self.mode is Mode.PREDICT else iter([batch.data]))
        if self.mode is not Mode.PREDICT and self.adapter.steps_per_execution() == 1 and not batch.has_optionals:
            # Through Keras's own trace, whose random operations then go on from where they are.
            with tf.device("/device:CPU:0"):
                one = tf.data.experimental.to_variant(tf.data.Dataset.from_tensors(batch.data))
                iterator = iter(tf.data.experimental.from_variant(one, batch.spec))
            return self.plain(iterator)
        if not self._for_one_batch:
            self._for_one_batch = TracedStep(self.adapter.step(self.mode), self.adapter.uses_xla())
        with self.adapter.keeping_seeds():
            return self._for_one_batch(batch)
