"""Running one `fit` on the replicas, or on one device with the reason."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator

import tensorflow as tf

from tflaunch.inside.compat import tensorflow as compat
from tflaunch.inside.compat.model import Mode, ModelAdapter
from tflaunch.inside.compat.protocols import DatasetIterator, Nest, Strategy
from tflaunch.inside.job import Job
from tflaunch.inside.notices import script_place
from tflaunch.inside.replicas import batches, consistency, idle, safety, tracing
from tflaunch.inside.replicas.batches import Batch
from tflaunch.inside.replicas.mirrors import Mirrors
from tflaunch.inside.replicas.safety import Obstacle
from tflaunch.inside.replicas.step_function import StepFunction
from tflaunch.inside.replicas.steps.base import ReplicatedStep
from tflaunch.inside.replicas.steps.built_in import BuiltInStep
from tflaunch.inside.replicas.steps.own import OwnStep
from tflaunch.protocol.messages import debug


class _Replicas:
    def __init__(self) -> None:
        # Two threads that exchange gradients on the same devices can wait for each other for ever.
        self.in_use = threading.RLock()


class Distribution:
    """Decides, step by step, whether a fit runs on the replicas. Once its training has left them, it stays off."""

    def __init__(self, job: Job, adapter: ModelAdapter, strategy: Strategy) -> None:
        self.job = job
        self.adapter = adapter
        self.replicas = strategy.num_replicas_in_sync
        self.mirrors = Mirrors(job, adapter, strategy)
        self.on_replicas = True
        self._attached: list[ReplicatedStep] = []
        self._epoch_is_new = True

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        in_use = self.job.state(_Replicas).in_use
        with contextlib.ExitStack() as stack:
            stack.callback(self.mirrors.detach)
            if self.replicas == 1 and not self.job.plan.strategy_named:  # The script has narrowed the job.
                self.on_replicas = False
            elif obstacle := self._first(safety.before_tracing(self.adapter)):
                self.give_up(obstacle)
            elif in_use.acquire(blocking=False):
                stack.callback(in_use.release)
            else:
                self.give_up(Obstacle("another thread's fit has the replicas", "fit one model at a time"))
            yield

    @contextlib.contextmanager
    def suspended(self, writes: bool) -> Iterator[None]:
        """For Keras's own functions, which expect ordinary variables."""
        try:
            with self.mirrors.ordinary():
                yield
        finally:
            if writes:
                self.mirrors.refresh()

    def begin_epoch(self) -> None:
        self._epoch_is_new = True

    def step(self, function: StepFunction, iterator: DatasetIterator) -> Nest:
        if not self.on_replicas:
            return function.plain(iterator)
        logs = None
        for _ in range(self.adapter.model.steps_per_execution):
            batch = batches.next_batch(self.adapter, iterator)
            consistency.check_batch_size(self.job, batch)
            if batch is None:
                break
            logs = self._run(function, batch)
        if logs is None:
            raise StopIteration
        return logs

    def _run(self, function: StepFunction, batch: Batch) -> Nest:
        if self.on_replicas and function.replicated is None:
            function.replicated = self._prepare(function.mode, batch)
        if self.on_replicas and isinstance(step := function.replicated, ReplicatedStep):
            if self._epoch_is_new and step.training:
                self._start_epoch(batch)
            piece = (batch.rows or 0) // self.replicas
            if batch.rows is None:
                idle.on_one_device(self.job, "this batch's parts differ in length", safety.WRITE_A_LOOP, trains=False)
            if step.smallest_piece_run is not None and piece >= step.smallest_piece_run:
                return self._run_on_replicas(step, batch, split=True)
            if (logs := self._run_or_undo(function, step, batch, piece)) is not None:
                return logs
        with self.suspended(writes=False):
            logs = function.on_one_device(batch)
        # Said only now: had the plain step failed as well, the fault would have been the script's own.
        if self.on_replicas and function.mode is Mode.TRAIN and isinstance(function.replicated, Obstacle):
            self.give_up(function.replicated)
        return logs

    def _start_epoch(self, batch: Batch) -> None:
        self._epoch_is_new = False
        if self.job.peers:
            consistency.sync_with_chief(self.job, self.adapter, batch)
        # A callback may have written through a handle that it took before the fit.
        self.mirrors.refresh()
        if batch.rows is not None and batch.rows < self.replicas:
            self.job.notice(
                f"warning: {script_place()}: a batch of {batch.rows} cannot be split among {self.replicas} replicas, "
                "so all but one sit idle; to use them, raise the batch size",
                "small batch",
            )

    def _prepare(self, mode: Mode, batch: Batch) -> ReplicatedStep | Obstacle:
        adapter, is_own = self.adapter, self.adapter.overrides(f"{mode.value}_step")
        if is_own and mode is not Mode.TRAIN:
            return Obstacle(f"the model has its own {mode.value}_step")
        with self.mirrors.ordinary():
            graph = tracing.one_device_graph(adapter, mode, batch)
            written = compat.written_variables(graph)
            obstacle = self._first(safety.after_tracing(adapter, graph, written, self.mirrors.devices[0]))
            debug(f"the {mode.value} step {f'stays on one device: {obstacle.cause}' if obstacle else 'is replicated'}")
            if obstacle and mode is Mode.TRAIN and self.job.peers:
                self.give_up(obstacle)
            return obstacle or (OwnStep if is_own else BuiltInStep)(self.job, adapter, mode, written)

    def _run_or_undo(self, function: StepFunction, step: ReplicatedStep, batch: Batch, piece: int) -> Nest:
        """Try a smaller piece than any before. A layer that assumes the batch's size fails here, and loses nothing."""
        job, adapter = self.job, self.adapter
        before = [(variable, variable.numpy()) for variable in step.variables]
        try:
            logs = self._run_on_replicas(step, batch, split=piece > 0)
            if step.training and not safety.updates_as_keras_does(adapter):
                trained = set(map(id, adapter.model.trainable_weights))
                consistency.check_update(job, adapter, [pair for pair in before if id(pair[0]) in trained])
        except Exception as error:
            if job.peers and isinstance(error, tf.errors.OpError):
                raise
            debug(f"undoing a step that failed on the replicas: {error}")
            for variable, value in before:
                variable.assign(value)
            fix = "try `strategy: {all_reduce: copy}`" if "NCCL" in str(error) else "fix the cause of that error"
            function.replicated = Obstacle(f"its step fails on the replicas ({summary_of(error)})", fix)
            if job.peers and step.training:
                self.give_up(function.replicated)
            return None
        step.smallest_piece_run = piece or step.smallest_piece_run
        if step.training and self.replicas > 1 and piece:
            job.notice(f"fit runs on {self.replicas} replicas, which share each batch", warning=False)
            if kinds := safety.per_replica_layers(adapter):
                job.notice(f"{', '.join(kinds)}: acts per replica, so numbers differ a little from one device's")
            if names := safety.metrics_fed_by_layers(adapter):
                job.notice(f"each replica updates the metric {', '.join(names)}, so it may differ from one device's")
            if adapter.optimizers() != adapter.inner_optimizers():
                job.notice("with loss scaling, replicas and one device may differ in which overflowing steps they skip")
        return logs

    def _run_on_replicas(self, step: ReplicatedStep, batch: Batch, split: bool) -> Nest:
        if step not in self._attached:
            self._attached.append(step)
            self.mirrors.attach(step.variables)
        return step(batch, split, self.mirrors)

    def _first(self, obstacles: Iterable[Obstacle]) -> Obstacle | None:
        return next((each for each in obstacles if not (each.doubt and self.job.plan.strategy_named)), None)

    def give_up(self, obstacle: Obstacle) -> None:
        self.on_replicas = False
        self.mirrors.detach()
        idle.on_one_device(self.job, f"in this fit, {obstacle.cause}", obstacle.fix)


def summary_of(error: Exception) -> str:
    """The line of a Keras or TensorFlow error that says what happened."""
    lines = [line.strip() for line in str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").splitlines()]
    frame = ("File ", "Exception encountered", "Graph execution", "Detected at", "[[", "(", "Arguments", "in user")
    counts = ("root error", "successful operations", "derived errors")
    telling = [line for line in lines if line and not line.startswith(frame) and not any(map(line.count, counts))]
    return f"{type(error).__name__}: {telling[0][:200]}" if telling else type(error).__name__
