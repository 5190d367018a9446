"""One `fit` and its validation: the order in which replicas, checkpoints and the trace take part."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from tflaunch.inside.cluster import saving
from tflaunch.inside.cluster.agreeing import agree
from tflaunch.inside.compat import tensorflow as compat
from tflaunch.inside.compat.model import Mode, ModelAdapter
from tflaunch.inside.compat.protocols import CallbackList, DatasetIterator, Nest
from tflaunch.inside.job import Job
from tflaunch.inside.loops.calls import Call
from tflaunch.inside.replicas import batches, idle
from tflaunch.inside.replicas.distribution import Distribution
from tflaunch.inside.replicas.safety import Obstacle
from tflaunch.inside.replicas.step_function import StepFunction
from tflaunch.inside.resume.replay import Resumer
from tflaunch.inside.runtime import trace


class ValidationCall(Call):
    """The `evaluate` that a fit makes after an epoch. It uses that fit's replicas."""

    def __init__(self, fit: FitCall) -> None:
        super().__init__(fit.job, fit.adapter, Mode.TEST, fit)
        self.distribution = fit.distribution
        self._replay = fit.replay

    def run(self, loop: Callable[..., Nest]) -> Nest:
        if not self._replay:
            return loop()
        return loop(callbacks=None, verbose=0) if self._replay.replays_validation else {}

    def _own_step(self, function: StepFunction, iterator: DatasetIterator) -> Nest:
        if not self._replay:
            return super()._own_step(function, iterator)
        batches.skip_step(self.adapter, iterator)
        return {}


class FitCall(Call):
    """A `fit`. Keras's callback events come through its `on_` methods, and `deliver` passes each one on."""

    def __init__(self, job: Job, adapter: ModelAdapter, outer: Call | None, distribution: Distribution | None) -> None:
        super().__init__(job, adapter, Mode.TRAIN, outer)
        self.distribution = distribution
        self.resumer: Resumer | None = None
        self.callbacks: CallbackList | None = None
        self._has_stepped = False
        self.shared_by_workers = job.peers is not None and (
            distribution is not None or compat.is_multi_worker(adapter.model.distribute_strategy)
        )

    @property
    def replay(self) -> Resumer | None:
        """The resumer, while it goes through epochs that an earlier run has finished."""
        return self.resumer if self.resumer and self.resumer.replaying else None

    def run(self, loop: Callable[..., Nest]) -> Nest:
        def distributed() -> Nest:
            with self.distribution.running() if self.distribution else contextlib.nullcontext():
                return loop()

        with idle.reported_by_fit(self.job):
            return super().run(distributed)

    def _own_step(self, function: StepFunction, iterator: DatasetIterator) -> Nest:
        self._has_stepped = True
        if self.replay:
            return self.replay.replay_step(iterator)
        with trace.step(self.job) if self.job.plan.trace_dir else contextlib.nullcontext():
            return super()._own_step(function, iterator)

    def on_train_begin(self, deliver: Callable[[], None], _: object) -> None:
        assert self.callbacks
        if self.resumer:
            self.resumer.begin(self.callbacks.callbacks)
        if not (self.resumer and self.resumer.was_finished):
            files = saving.files_left_to_chief(self.job, self.adapter.keras, self.callbacks)
            with files if self.shared_by_workers else contextlib.nullcontext():
                deliver()

    def on_epoch_begin(self, deliver: Callable[[], None], epoch: int) -> None:
        if self.resumer:
            self.resumer.begin_epoch(epoch)
        if not self.replay:
            deliver()
            if self.distribution:
                self.distribution.begin_epoch()

    def on_train_batch_begin(self, deliver: Callable[[], None], _: int) -> None:
        if not self.replay:
            deliver()

    def on_train_batch_end(self, deliver: Callable[[], None], _: int) -> None:
        if not self._has_stepped and self.distribution and self.distribution.on_replicas:
            self.distribution.give_up(Obstacle("the model has its own train_function"))
        if not self.replay:
            deliver()
            self._stop_together()
            if self.resumer:
                self.resumer.count_step()

    def on_epoch_end(self, deliver: Callable[[], None], epoch: int) -> None:
        if not self.replay:
            deliver()
            self._stop_together()
        if self.resumer:
            self.resumer.end_epoch(epoch)

    def on_train_end(self, deliver: Callable[[], None], _: object) -> None:
        if not (self.resumer and self.resumer.was_finished):
            deliver()
        if self.resumer:
            self.resumer.end()

    def _stop_together(self) -> None:
        if self.distribution and self.job.peers:
            model = self.adapter.model
            model.stop_training = any(agree(self.job, "callbacks", bool(model.stop_training)))
