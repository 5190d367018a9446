"""A model's train, test or predict function, with what tflaunch has traced for it."""

from __future__ import annotations

from collections.abc import Callable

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
        self._for_one_batch: TracedStep | None = None

    def on_one_device(self, batch: Batch) -> Nest:
        """Run a batch that has already been taken from Keras's iterator."""
        if batch.spec is None:
            return self.plain([batch.data] if self.mode is Mode.PREDICT else iter([batch.data]))
        if not self._for_one_batch:
            self._for_one_batch = TracedStep(self.adapter.step(self.mode), self.adapter.uses_xla())
        return self._for_one_batch(batch)
