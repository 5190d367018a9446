"""One call of `fit`, `evaluate` or `predict`, and where its steps go."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import tensorflow as tf

from tflaunch.inside.compat.model import Mode, ModelAdapter
from tflaunch.inside.compat.protocols import DatasetIterator, Nest
from tflaunch.inside.job import Job
from tflaunch.inside.loops import on_host
from tflaunch.inside.replicas.distribution import Distribution
from tflaunch.inside.replicas.step_function import StepFunction


class Call:
    """With no `distribution`, it runs as Keras has it."""

    def __init__(self, job: Job, adapter: ModelAdapter, mode: Mode) -> None:
        self.job = job
        self.adapter = adapter
        self.mode = mode
        self.distribution: Distribution | None = None

    def run(self, loop: Callable[..., Nest]) -> Nest:
        """Run Keras's loop, whose arguments are all bound."""
        with self.distribution.running() if self.distribution else contextlib.nullcontext():
            return loop()

    def step(self, function: StepFunction, iterator: DatasetIterator) -> Nest:
        outputs = self._step(function, iterator)
        is_kept_by_keras = function.mode is Mode.PREDICT and self.job.plan.uuids and tf.executing_eagerly()
        return on_host.copied(outputs) if is_kept_by_keras else outputs

    def _step(self, function: StepFunction, iterator: DatasetIterator) -> Nest:
        is_loops_own = function.adapter.model is self.adapter.model and function.mode is self.mode
        if is_loops_own and isinstance(iterator, (tf.data.Iterator, tf.distribute.DistributedIterator)):
            return self._own_step(function, iterator)
        if is_loops_own and self.mode is Mode.PREDICT and self.distribution and isinstance(iterator, list):
            return self.distribution.predict(function, iterator)
        return function.plain(iterator)

    def _own_step(self, function: StepFunction, iterator: DatasetIterator) -> Nest:
        return self.distribution.step(function, iterator) if self.distribution else function.plain(iterator)
