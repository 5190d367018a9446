"""One `fit` and its validation: the order in which replicas, checkpoints and the trace take part."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

from tflaunch.inside.cluster import saving
from tflaunch.inside.cluster.agreeing import agree
from tflaunch.inside.compat import tensorflow as compat
from tflaunch.inside.compat.model import Mode, ModelAdapter
from tflaunch.inside.compat.protocols import CallbackList, DatasetIterator, Nest
from tflaunch.inside.job import Job
from tflaunch.inside.loops import shared_fit
from tflaunch.inside.loops.calls import Call
from tflaunch.inside.replicas import batches, idle
from tflaunch.inside.replicas.distribution import Distribution
from tflaunch.inside.replicas.safety import Obstacle
from tflaunch.inside.replicas.step_function import StepFunction
from tflaunch.inside.resume import loops
from tflaunch.inside.resume.replay import Resumer
from tflaunch.inside.runtime import profiler


class ValidationCall(Call):
    """The `evaluate` that a fit makes after an epoch. It uses that fit's replicas."""

    def __init__(self, fit: FitCall) -> None:
        super().__init__(fit.job, fit.adapter, Mode.TEST)
        self.distribution = fit.distribution if fit.distribution and fit.distribution.group.replicas > 1 else None
        self._resumer = fit.resumer

    def run(self, loop: Callable[..., Nest]) -> Nest:
        if self._resumer and self._resumer.replaying:
            return loop(callbacks=None, verbose=0) if self._resumer.replays_validation else {}
        with self._resumer.validating() if self._resumer else contextlib.nullcontext():
            return loop()

    def _own_step(self, function: StepFunction, iterator: DatasetIterator) -> Nest:
        if self._resumer and self._resumer.replaying:
            batches.skip_step(self.adapter, iterator)
            return {}
        if self._resumer:
            self._resumer.on_validation_step()
        return super()._own_step(function, iterator)


class FitCall(Call):
    """A `fit`. Keras's callback events come through its `on_` methods, and `deliver` passes each one on."""

    def __init__(self, job: Job, adapter: ModelAdapter, distribution: Distribution | None) -> None:
        super().__init__(job, adapter, Mode.TRAIN)
        self.distribution = distribution
        self.resumer: Resumer | None = None
        self.callbacks: CallbackList | None = None
        self._has_stepped = False
        self.shared_by_workers = job.peers is not None and (
            distribution is not None or compat.is_multi_worker(adapter.model.distribute_strategy)
        )

    def run(self, loop: Callable[..., Nest]) -> Nest:
        def distributed() -> Nest:
            with self.distribution.running() if self.distribution else contextlib.nullcontext():
                resumed = functools.partial(self._with_resumable_input, loop, self.resumer) if self.resumer else loop
                if not self.shared_by_workers:
                    return resumed()
                return shared_fit.run(self.job, self.adapter, self.distribution, resumed, getattr(loop, "keywords", {}))

        saved = contextlib.closing(self.resumer) if self.resumer else contextlib.nullcontext()
        with idle.reported_by_fit(self.job), loops.running(self.job), saved:
            return distributed()

    def _with_resumable_input(self, loop: Callable[..., Nest], resumer: Resumer, x: object = None) -> Nest:
        """`x` is the input with only this worker's rows, if it has been split."""
        split = self.distribution.split_input if self.distribution else None
        given = resumer.arguments["x"] if x is None else x
        return loop(x=resumer.input_for_keras(given, split.skipping if split else None))

    def _own_step(self, function: StepFunction, iterator: DatasetIterator) -> Nest:
        self._has_stepped = True
        own_step = super()._own_step

        def train(batches: DatasetIterator) -> Nest:
            with profiler.step(self.job) if self.job.plan.trace_dir else contextlib.nullcontext():
                return own_step(function, batches)

        return self.resumer.step(function, iterator, train) if self.resumer else train(iterator)

    def on_train_begin(self, deliver: Callable[[], None], _: object) -> None:
        callbacks = self.callbacks
        assert callbacks

        def begin() -> None:
            files = saving.files_left_to_chief(self.job, self.adapter.keras, callbacks)
            with files if self.shared_by_workers else contextlib.nullcontext():
                deliver()

        self.resumer.on_train_begin(begin, callbacks) if self.resumer else begin()

    def on_epoch_begin(self, deliver: Callable[[], None], epoch: int) -> None:
        def begin() -> None:
            deliver()
            if self.distribution:
                self.distribution.begin_epoch()

        self.resumer.on_epoch_begin(begin, epoch) if self.resumer else begin()

    def on_train_batch_begin(self, deliver: Callable[[], None], step: int) -> None:
        if self.distribution:
            steps = (getattr(self.callbacks, "params", None) or {}).get("steps")
            self.distribution.ends_epoch = bool(steps and step + 1 >= steps)
        self.resumer.on_batch_begin(deliver) if self.resumer else deliver()

    def on_train_batch_end(self, deliver: Callable[[], None], _: int) -> None:
        if not self._has_stepped and self.distribution and self.distribution.on_replicas:
            self.distribution.give_up(Obstacle("the model has its own train_function"))
        end = functools.partial(self._deliver_and_agree, deliver)
        self.resumer.on_batch_end(end) if self.resumer else end()

    def on_epoch_end(self, deliver: Callable[[], None], epoch: int) -> None:
        end = functools.partial(self._deliver_and_agree, deliver)
        self.resumer.on_epoch_end(end, epoch) if self.resumer else end()

    def on_train_end(self, deliver: Callable[[], None], _: object) -> None:
        self.resumer.on_train_end(deliver) if self.resumer else deliver()

    def _deliver_and_agree(self, deliver: Callable[[], None]) -> None:
        """If a callback ends the fit on one worker, it ends on all."""
        deliver()
        if (self.distribution or self.resumer) and self.job.peers:
            model = self.adapter.model
            model.stop_training = any(agree(self.job, "callbacks", bool(model.stop_training)))
