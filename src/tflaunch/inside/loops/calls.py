"""One call of `fit`, `evaluate` or `predict`, and where its steps go."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import tensorflow as tf

from tflaunch.inside.compat.model import Mode, ModelAdapter
from tflaunch.inside.compat.protocols import DatasetIterator, Nest
from tflaunch.inside.job import Job
from tflaunch.inside.replicas.distribution import Distribution
from tflaunch.inside.replicas.step_function import StepFunction


class Call:
    """A call that runs as Keras has it, on one device. `outer` is the call whose callback made this one."""

    def __init__(self, job: Job, adapter: ModelAdapter, mode: Mode, outer: Call | None) -> None:
        self.job = job
        self.adapter = adapter
        self.mode = mode
        self.outer = outer
        self.distribution: Distribution | None = None

    @property
    def within_fit(self) -> bool:
        return self.mode is Mode.TRAIN or bool(self.outer and self.outer.within_fit)

    def run(self, loop: Callable[..., Nest]) -> Nest:
        """Run Keras's loop, whose arguments are all bound."""
        distribution = self.outer and self.outer.distribution
        with distribution.suspended(writes=True) if distribution else contextlib.nullcontext():
            return loop()

    def step(self, function: StepFunction, iterator: DatasetIterator) -> Nest:
        is_loops_own = function.adapter.model is self.adapter.model and function.mode is self.mode
        if is_loops_own and isinstance(iterator, (tf.data.Iterator, tf.distribute.DistributedIterator)):
            return self._own_step(function, iterator)
        # A callback's train_on_batch or the like, which other workers may not be making.
        writes = function.mode is Mode.TRAIN
        with self.distribution.suspended(writes) if self.distribution else contextlib.nullcontext():
            return function.plain(iterator)

    def _own_step(self, function: StepFunction, iterator: DatasetIterator) -> Nest:
        return self.distribution.step(function, iterator) if self.distribution else function.plain(iterator)
