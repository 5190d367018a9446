"""A step that has passed its check against one device, and is watched while it is used."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import tensorflow as tf

from tflaunch.inside.compat.model import Mode
from tflaunch.inside.compat.protocols import DatasetIterator, Nest, Storage
from tflaunch.inside.notices import script_place
from tflaunch.inside.replicas import acceptance, batch_norm, consistency, pieces, safety, strategy, tracing
from tflaunch.inside.replicas.acceptance import NAME_THE_STRATEGY, StaysOnOneDevice
from tflaunch.inside.replicas.batches import Batch
from tflaunch.inside.replicas.check import kept, rows, variables
from tflaunch.inside.replicas.check.check import Check
from tflaunch.inside.replicas.failures import obstacle_for, raise_if_final, summary_of
from tflaunch.inside.replicas.group import Group, Task
from tflaunch.inside.replicas.mirrors import Mirrors
from tflaunch.inside.replicas.pieces import PiecewiseStep
from tflaunch.inside.replicas.recipe import Recipe
from tflaunch.inside.replicas.safety import Obstacle
from tflaunch.inside.replicas.step import ReplicatedStep, Scatter

# A step with the script's own code is checked again after 16, 128, ... steps.
FIRST_REPEAT, REPEAT_FACTOR = 16, 8


class CheckedStep:
    """Making or calling one raises StaysOnOneDevice, with every variable as it was, if the step cannot be shared.

    `within_fit` is false for an `evaluate` or `predict` of its own, which must give exactly one device's result.
    """

    def __init__(self, task: Task, batch: Batch, within_fit: bool) -> None:
        self._task = task
        self._within_fit = within_fit
        self._mirrors = task.job.state(Mirrors)
        self._least_rows: int | None = None
        self._steps, self._next_check = 0, FIRST_REPEAT
        self._check: Check | None = None
        self._variables: consistency.SharedVariables
        self._written: list[Storage]
        self._running_state: list[Storage]
        self._recipe: Recipe
        self._has_noise = self._has_batch_norm = self._may_check_again = False
        self._uses_xla = task.adapter.uses_xla()
        # By whether batch norm is synchronized.
        self._variants: dict[bool, ReplicatedStep] = {}
        self._trainable: list[int] = []
        # A check that has passed is kept once the step has also run.
        self._to_keep: tuple[str, dict[str, object]] | None = None
        self.scatter = Scatter(task.group)
        if task.group.in_pieces and (batch.rows or 0) < 2 * task.group.replicas:
            raise StaysOnOneDevice(Obstacle("a replica has only one row"))
        try:
            with task.adapter.keeping_seeds():
                self._first_check(batch)
        except BaseException:
            self._end_checks()
            raise
        if not (safety.has_own_code(task.adapter, task.mode) and self._may_check_again):
            self._end_checks()

    def __call__(self, batch: Batch) -> Nest:
        batch = self.scatter(batch)
        assert batch.rows
        self._variables.bring_up_to_date()
        if self._check and self._steps >= self._next_check and batch.rows >= self._check.count:
            with self._task.adapter.keeping_seeds():
                self._check_again(self._check, batch)
        self._steps += 1
        with self._mirrors.stepping():
            step = self._step_for(batch)
            if self._task.mode is Mode.TRAIN and step.has_run and batch.rows >= (self._least_rows or 0):
                return step(batch)
            return self._run_or_undo(batch)

    def _step_for(self, batch: Batch) -> ReplicatedStep:
        job, _, _, group = task = self._task
        assert batch.rows
        can_synchronize = self._has_batch_norm and not group.in_pieces
        together = can_synchronize and batch_norm.is_synchronized(job.plan.batch_norm, batch.rows, group.replicas)
        if together not in self._variants:
            self._variants[together] = (
                PiecewiseStep(task, self._recipe, self._running_state, uses_xla=self._uses_xla)
                if group.in_pieces
                else ReplicatedStep(task, self._recipe, uses_xla=self._uses_xla, synchronizes=together)
            )
        return self._variants[together]

    def _follow(self, recipe: Recipe) -> None:
        self._recipe, self._variants = recipe, {}

    def repeat(self, batch: Batch, logs: Nest, iterator: DatasetIterator, count: int) -> tuple[Nest, int, Batch | None]:
        """As ReplicatedStep.repeat, where that is possible."""
        has_scalar_logs = all(tf.is_tensor(log) and log.shape.rank == 0 for log in tf.nest.flatten(logs))
        # Workers compare each batch's size before they exchange anything.
        is_led_by_python = self._task.group.spans_workers or self._task.group.in_pieces
        if is_led_by_python or not has_scalar_logs or batch.has_optionals or self._least_rows is None:
            return logs, count, None
        step, least_rows = self._step_for(batch), self._least_rows
        if self._has_batch_norm and self._task.job.plan.batch_norm == "auto" and not step.synchronizes:
            least_rows = max(least_rows, batch_norm.ENOUGH_ROWS * self._task.group.replicas)
        with self._mirrors.stepping():
            logs, left, unused = step.repeat(self.scatter(batch), logs, iterator, count, least_rows)
        self._steps += count - left
        return logs, left, unused

    def check_trainable(self) -> None:
        if self._trainable and self._trainable != list(map(id, self._task.adapter.model.trainable_weights)):
            self._task.job.notice(
                f"warning: {script_place()}: a layer's `trainable` has changed since `compile`, so the replicas may "
                "train other weights than one device would; call `compile` again after changing it"
            )

    def _first_check(self, batch: Batch) -> None:
        job, adapter, mode, group = checked = self._task
        if not group.spans_workers:
            # Two replicas show all that more would, with fewer rows and fewer traces.
            checked = checked._replace(
                group=Group(job, strategy.by_copies(job, group.devices[:2]), False, group.in_pieces)
            )
        try:
            batch = self.scatter(batch)
            # Layers remember their first input's shape.
            is_traced = safety.has_own_code(adapter, mode) or not all(layer.built for layer in adapter.layers())
            graph = tracing.one_device_graph(adapter, mode, batch) if is_traced else None
            if mode is Mode.TRAIN and not is_traced:
                adapter.build_for(batch.data)  # TensorFlow traces twice if the first trace makes variables.
        except Exception as error:
            raise StaysOnOneDevice(obstacle_for(self._task, error)) from error
        assert batch.rows
        piece = 1 if group.in_pieces else batch.rows // group.replicas
        plans = rows.plans(checked, batch, piece, graph if safety.has_own_code(adapter, mode) else None)
        for counts in plans:
            self._may_check_again = counts[0] <= plans[0][0]
            try:
                return self._check_unless_known(checked, batch, counts)
            except StaysOnOneDevice:
                raise
            except Exception as error:
                obstacle, cause = obstacle_for(self._task, error), error
        raise StaysOnOneDevice(obstacle) from cause

    def _check_unless_known(self, checked: Task, batch: Batch, counts: Sequence[int]) -> None:
        """It is known if a step has passed that traced the same, on one device and on the replicas."""
        job, _, mode, group = self._task
        check = self._new_check(checked, batch, counts[0])
        # What Python does in a step is not in its trace, and workers need not share a cache.
        can_be_kept = not (check.rerun.calls_python or group.spans_workers or group.in_pieces)
        key = f"{check.key}-{batch.rows}-{group.replicas}" if can_be_kept else None
        if key and (earlier := kept.find(job, key)):
            with contextlib.suppress(Exception):  # A check and a first step then meet the error, and deal with it.
                check.go_on_from(earlier)
                self._follow(check.recipe())
                if kept.digest(self._step_for(batch).trace(batch)) == earlier["replicas"]:
                    return
            check = self._new_check(checked, batch, counts[0])
        if mode is Mode.TRAIN:
            parts = "a batch's pieces" if group.in_pieces else f"{group.replicas} replicas"
            job.notice(f"checking that {parts} get {group.whose} numbers", warning=False)
        verdict = check.run(batch, counts)
        acceptance.accept(self._task, verdict, within_fit=self._within_fit, is_first=True)
        self._follow(verdict.recipe)
        if key and verdict.is_clean:
            self._to_keep = key, check.findings()

    def _new_check(self, checked: Task, batch: Batch, count: int) -> Check:
        self._end_checks()
        self._check = check = Check(checked, batch, count)
        self._refuse_by_trace(check)
        self._has_noise, self._has_batch_norm = check.rerun.has_noise, check.rerun.has_batch_norm
        self._mirrors.add(check.variables.used, self._task.group.devices)
        self._written = check.variables.written
        self._running_state = [each for each in self._written if variables.key(each) not in check.variables.optimized]
        self._variables = consistency.SharedVariables(self._task, check.variables.used, self._written)
        self._variables.bring_up_to_date()
        return check

    def _refuse_by_trace(self, check: Check) -> None:
        if obstacle := safety.placement(self._task, check.rerun.concrete.graph):
            raise StaysOnOneDevice(obstacle)
        if self._task.group.in_pieces and (cause := pieces.why_not(self._task, check.rerun.has_batch_norm)):
            raise StaysOnOneDevice(Obstacle(cause))
        if not self._within_fit and (check.rerun.has_noise or check.rerun.has_batch_norm):
            raise StaysOnOneDevice(Obstacle("it draws random numbers, or normalizes by the batch"))
        if self._task.mode is Mode.PREDICT and check.variables.written:
            raise StaysOnOneDevice(Obstacle("it changes variables"))

    def _check_again(self, check: Check, batch: Batch) -> None:
        job, _, mode, group = self._task
        self._next_check *= REPEAT_FACTOR
        try:
            verdict = check.run(batch, [check.count])
        except Exception as error:
            if group.spans_workers:
                raise_if_final(self._task, error)
            self._end_checks()  # The step itself has been running.
            return
        if verdict.difference:
            self._end_checks()
            cause = f"after {self._steps} steps, {verdict.difference} {group.where} differs from {group.whose}"
            if group.in_pieces or not (job.plan.strategy_named and self._within_fit):
                raise StaysOnOneDevice(Obstacle(f"{cause}, and earlier steps may have differed too", NAME_THE_STRATEGY))
            job.notice(f"warning: {script_place()}: {cause}; continuing on the replicas")
            return
        if verdict.wrong_logs:
            acceptance.accept(self._task, verdict._replace(doubt=None), within_fit=self._within_fit, is_first=False)
        if _rules(verdict.recipe) != _rules(self._recipe):
            job.notice(
                f"warning: {script_place()}: in the first {self._steps} {mode.value} steps, a metric or another "
                "running state may have differed from one device's"
            )
            self._follow(verdict.recipe)

    def _run_or_undo(self, batch: Batch) -> Nest:
        """Run a smaller piece than any before. A layer that assumes the batch's size fails here, and loses nothing."""
        job, adapter, mode, group = self._task
        assert batch.rows
        before = [(variable, variable.numpy()) for variable in self._written]
        step = self._step_for(batch)
        try:
            with contextlib.nullcontext() if step.has_run else adapter.keeping_seeds():
                logs = step(batch)
            if mode is Mode.TRAIN and self._least_rows is None and safety.has_own_code(adapter, mode):
                consistency.check_update(self._task, [pair for pair in before if pair[0].trainable])
        except Exception as error:
            for variable, value in before:
                variable.assign(value)
            self._mirrors.refresh(self._written)
            obstacle = obstacle_for(self._task, error)
            if not self._uses_xla:
                raise StaysOnOneDevice(obstacle) from error
            self._uses_xla, self._variants = False, {}
            logs = self._run_or_undo(batch)
            acceptance.say_uncompiled(self._task, "", summary_of(error))
            return logs
        if self._to_keep:
            (key, findings), self._to_keep = self._to_keep, None
            kept.keep(job, key, {**findings, "replicas": kept.digest(step.trace(batch))})
        if any(each.has_uncompiled_loops for each in step.compiled):
            cause = "synchronized batch norm, or a loss over the whole batch, parts it from its backward pass"
            acceptance.say_uncompiled(self._task, "each RNN or other loop in ", cause)
        if mode is Mode.TRAIN and not step.has_run:
            acceptance.say_what_differs(step, batch.rows, has_noise=self._has_noise)
        step.has_run = True
        if mode is Mode.TRAIN and self._least_rows is None:
            self._trainable = list(map(id, adapter.model.trainable_weights))
        self._least_rows = min(self._least_rows or batch.rows, batch.rows // group.replicas * group.replicas)
        return logs

    def _end_checks(self) -> None:
        if self._check:
            self._check.close()
            self._check = None


def _rules(recipe: Recipe) -> object:
    return recipe._replace(merges=()), [(id(variable), merge) for variable, merge in recipe.merges]
