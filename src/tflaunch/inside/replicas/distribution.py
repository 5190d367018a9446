"""Running one `fit`, `evaluate` or `predict` on the replicas, or on one device with the reason."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tflaunch.inside.cluster.own_rows import OwnRows
from tflaunch.inside.compat.model import Mode, ModelAdapter
from tflaunch.inside.compat.protocols import DatasetIterator, Nest
from tflaunch.inside.microbatches import Microbatches
from tflaunch.inside.notices import script_place
from tflaunch.inside.replicas import batches, consistency, idle, safety
from tflaunch.inside.replicas.acceptance import StaysOnOneDevice
from tflaunch.inside.replicas.batches import Batch
from tflaunch.inside.replicas.checked_step import CheckedStep
from tflaunch.inside.replicas.group import Group, Task
from tflaunch.inside.replicas.mirrors import Mirrors
from tflaunch.inside.replicas.reading_ahead import ReadAhead
from tflaunch.inside.replicas.safety import Obstacle
from tflaunch.inside.replicas.step_function import StepFunction
from tflaunch.inside.watch import progress

CALLS = {Mode.TRAIN: "fit", Mode.TEST: "evaluate", Mode.PREDICT: "predict"}
# An `evaluate` or `predict` with fewer rows and fewer batches would not earn back its check and its traces.
LEAST_ROWS, LEAST_BATCHES = 1000, 32


def is_worth_sharing(batches: int, rows: int) -> bool:
    return batches >= LEAST_BATCHES or rows >= LEAST_ROWS


class Distribution:
    """Decides, step by step, whether a call runs on the replicas. Once it has left them, it stays off.

    `expected_batches` is the length of an `evaluate` or `predict`, if that is known.
    """

    def __init__(self, adapter: ModelAdapter, mode: Mode, group: Group, expected_batches: int | None = None) -> None:
        self.job = group.job
        self.adapter = adapter
        self.mode = mode
        self.group = group
        self.on_replicas = True
        # Set where this worker decodes only its own rows of the training input.
        self.split_input: OwnRows | None = None
        self._mirrors = self.job.state(Mirrors)
        self._expected_batches = expected_batches
        self._batches = 0
        self._is_large = mode is Mode.TRAIN
        self._epoch_is_new = True
        self._has_said_whole = False
        # Nothing is read ahead then, as a callback may change the input between epochs.
        self.ends_epoch = False
        self._ahead: ReadAhead | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.group.replicas == 1 and not self._wants_pieces(self.mode):
                self.on_replicas = False
            elif obstacle := next(safety.before_tracing(self.adapter, self.mode), None):
                self.give_up(obstacle)
            elif self._mirrors.in_use.acquire(blocking=False):
                stack.callback(self._mirrors.in_use.release)
                stack.enter_context(self._mirrors.watching())
            else:
                self.give_up(Obstacle("another thread's fit has the replicas", "fit one model at a time"))
            stack.callback(lambda: self._ahead.drop() if self._ahead else None)
            yield

    def begin_epoch(self) -> None:
        self._epoch_is_new = True

    def step(self, function: StepFunction, iterator: DatasetIterator) -> Nest:
        """What one call of Keras's function does: a step for each of the next steps_per_execution batches."""
        is_off = not self.on_replicas or isinstance(self._replicated(function), Obstacle)
        if is_off and not (self._ahead and self._ahead.iterator is iterator):
            return self._step_off_replicas(function, iterator)
        if function.mode is Mode.TRAIN and not function.replicated:
            self.adapter.prepare(function.plain, iterator)
        results, left, batch = [], self.adapter.steps_per_execution(), None
        while left:
            batch = batch or self._next_batch(function, iterator)
            consistency.check_batch_size(self.group, batch)
            if batch is None:
                break
            results.append(self._run(function, batch))
            left, step = left - 1, self._replicated(function)
            if left and isinstance(step, CheckedStep) and function.mode is not Mode.PREDICT and self._is_split(batch):
                results[-1], left, batch = step.repeat(batch, results[-1], iterator, left)
            else:
                batch = None
        if not results or (left and not self.adapter.returns_short_execution):
            raise StopIteration
        return batches.joined(results) if function.mode is Mode.PREDICT and len(results) > 1 else results[-1]

    def predict(self, function: StepFunction, given: list[Nest]) -> Nest:
        """Keras 3 reads the batches for its predict function itself."""
        parts = [Batch(batches.without_optionals(data)) for data in given]
        if not self.on_replicas or isinstance(self._replicated(function), Obstacle):
            return function.plain(given)
        results = [self._run(function, batch) for batch in parts]
        return batches.joined(results) if len(results) > 1 else results[0]

    def _next_batch(self, function: StepFunction, iterator: DatasetIterator) -> Batch | None:
        if self._ahead and self._ahead.iterator is iterator:
            ahead, self._ahead = self._ahead, None
            batch = progress.fetch_timed(self.job, ReadAhead.batch, ahead)
        else:
            batch = batches.next_batch(self.adapter, iterator)
        step = self._replicated(function)
        is_one_step = function.mode is Mode.TRAIN and self.adapter.steps_per_execution() == 1
        if batch and self.on_replicas and isinstance(step, CheckedStep) and is_one_step and not self.ends_epoch:
            batch, scatter = step.scatter(batch), step.scatter

            def read() -> Batch | None:
                following = batches.next_batch(self.adapter, iterator)
                return following and scatter(following)

            self._ahead = ReadAhead(iterator, read)
        return batch

    def _step_off_replicas(self, function: StepFunction, iterator: DatasetIterator) -> Nest:
        logs = function.plain(iterator)
        self._report(function)
        return logs

    def _replicated(self, function: StepFunction) -> CheckedStep | Obstacle | None:
        return function.replicated.get(self.mode is Mode.TRAIN)

    def _is_split(self, batch: Batch) -> bool:
        return self.on_replicas and self._is_large and (batch.rows or 0) >= self.group.replicas

    def _run(self, function: StepFunction, batch: Batch) -> Nest:
        task, within_fit = Task(self.job, self.adapter, function.mode, self.group), self.mode is Mode.TRAIN
        self._batches += 1
        count = self._expected_batches or self._batches
        self._is_large = self._is_large or is_worth_sharing(count, count * (batch.rows or 0))
        if self._epoch_is_new and function.mode is Mode.TRAIN and self.on_replicas:
            self._start_epoch(function, batch)
        obstacle = None
        try:
            if self._is_split(batch) and not isinstance(self._replicated(function), Obstacle):
                return self._run_checked(function, task, batch)
        except StaysOnOneDevice as refusal:
            obstacle = refusal.obstacle
            # An error may be the script's own, which the plain step will raise.
            if self.group.spans_workers and function.mode is Mode.TRAIN and not refusal.__cause__:
                self.give_up(refusal.obstacle)
        if batch.rows is None and within_fit and self.on_replicas:
            idle.on_one_device(self.job, "this batch's parts differ in length", safety.WRITE_A_LOOP, trains=False)
        logs = function.on_one_device(batch)
        if obstacle:
            function.replicated[within_fit] = obstacle
        elif self.group.spans_workers and function.mode is Mode.TRAIN:
            consistency.take_from_chief(task, list(map(self.adapter.storage, self.adapter.training_variables())))
        self._report(function)
        return logs

    def _wants_pieces(self, mode: Mode) -> bool:
        return mode is Mode.TRAIN and self.job.plan.wants_pieces()

    def _run_checked(self, function: StepFunction, task: Task, batch: Batch) -> Nest:
        """In pieces if those are wanted and get the right numbers, and otherwise whole on the replicas."""
        group, within_fit = self.group, self.mode is Mode.TRAIN
        in_pieces = self._wants_pieces(task.mode) and not function.runs_whole
        try:
            if not isinstance(step := self._replicated(function), CheckedStep):
                sharing = Group(self.job, group.strategy, group.spans_workers, in_pieces)
                step = function.replicated[within_fit] = CheckedStep(task._replace(group=sharing), batch, within_fit)
            return step(batch)
        except StaysOnOneDevice as refusal:
            if not in_pieces or group.replicas == 1:
                raise
            self._say_whole(refusal.obstacle)
        function.runs_whole = True
        function.replicated.pop(within_fit, None)
        return self._run_checked(function, task, batch)

    def _say_whole(self, obstacle: Obstacle) -> None:
        if self._wants_pieces(self.mode) and not self._has_said_whole:
            self._has_said_whole = True
            self.job.state(Microbatches).refuse(self.job, obstacle.cause)

    def _report(self, function: StepFunction) -> None:
        """Called after the plain step: had that failed as well, the fault would have been the script's own."""
        if self.on_replicas and isinstance(obstacle := self._replicated(function), Obstacle):
            if function.mode is self.mode:
                self.give_up(obstacle)
            else:
                self.job.notice(f"{script_place()}: validation runs on one device: {obstacle.cause}", warning=False)

    def _start_epoch(self, function: StepFunction, batch: Batch) -> None:
        self._epoch_is_new = False
        if isinstance(step := self._replicated(function), CheckedStep):
            step.check_trainable()
        # GPUs sum in no fixed order, so the copies may have drifted apart in their last digits.
        self._mirrors.assume_changed()
        consistency.check_same_input(self.group, batch, self.split_input)
        if batch.rows is not None and batch.rows < self.group.replicas:
            self.job.notice(
                f"warning: {script_place()}: a batch of {batch.rows} cannot be split among {self.group.replicas} "
                "replicas, so all but one sit idle; to use them, raise the batch size",
                "small batch",
            )

    def give_up(self, obstacle: Obstacle) -> None:
        self.on_replicas = False
        self._say_whole(obstacle)
        if self.mode is Mode.TRAIN:
            idle.on_one_device(self.job, f"in this fit, {obstacle.cause}", obstacle.fix)
        else:
            text = f"{script_place()}: {CALLS[self.mode]} runs on one device: {obstacle.cause}"
            self.job.notice(text, warning=False)
