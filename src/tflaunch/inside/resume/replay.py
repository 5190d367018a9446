"""Saving a fit at each epoch's end, and picking it up again.

A resumed fit goes through its finished epochs with no training and no callbacks, and reads their input again. That
leaves shuffles, generators and augmentation where they were, whatever the input is made of.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from tflaunch.inside.cluster.agreeing import agree, is_chief
from tflaunch.inside.compat.model import Mode, ModelAdapter
from tflaunch.inside.compat.protocols import DatasetIterator, Nest
from tflaunch.inside.job import Job
from tflaunch.inside.replicas import batches, tracing
from tflaunch.inside.replicas.batches import Batch
from tflaunch.inside.resume import format as checkpoint
from tflaunch.inside.resume import identity, state
from tflaunch.protocol.handoff import STOP_MARK

# Past this, getting back to work matters more than reading the same batches as an uninterrupted run.
REPLAY_S = 120.0


class Resumer:
    """One fit's checkpoint: replays the epochs that it holds, restores it, and saves each later epoch."""

    @classmethod
    def for_fit(
        cls, job: Job, adapter: ModelAdapter, arguments: dict[str, Any], shared_by_workers: bool
    ) -> Resumer | None:
        if adapter.overrides("make_train_function"):
            job.notice("warning: checkpoint.dir does not cover a model with its own make_train_function")
            return None
        plan = job.plan
        assert plan.checkpoint_dir and plan.fit_ledger
        if plan.peers and not shared_by_workers:
            job.notice("warning: checkpoint.dir does not cover workers that each train a model of their own")
            return None
        folder, fit = Path(plan.checkpoint_dir), identity.identify(adapter, arguments)
        name = identity.claim(job, folder, Path(plan.fit_ledger), fit) if is_chief(job) else ""
        return cls(job, adapter, arguments, folder / agree(job, "fit", name)[0], fit)

    def __init__(
        self, job: Job, adapter: ModelAdapter, arguments: dict[str, Any], path: Path, fit: identity.Identity
    ) -> None:
        self.job = job
        self.adapter = adapter
        self.model = adapter.model
        self.path = path
        self.fit = fit
        self.epochs = arguments["epochs"]
        runs_on = arguments["steps_per_epoch"] is not None
        # An epoch's first batch settles the order of arrays, so the rest need not be read unless an epoch ends midway.
        self.has_position = runs_on or _is_stream(adapter, arguments["x"])
        self.reads_ahead = runs_on and _is_stream(adapter, arguments["x"])
        self.validates_on_stream = _is_stream(adapter, arguments["validation_data"])
        self.saved = checkpoint.load(job, path)
        self.epoch = self.saved["epoch"] if self.saved else 0
        if len(set(agree(job, "checkpoint", self.epoch))) > 1:
            checkpoint.refuse(job, path, "the workers see different versions of it")
        if self.epoch > self.epochs:
            checkpoint.refuse(job, path, f"it has {self.epoch} epochs, and this fit asks for {self.epochs}")
        self.was_finished = bool(
            self.saved and self.saved["finished"] and (self.saved["stopped"] or self.epoch == self.epochs)
        )
        self.steps: dict[int, int] = dict(self.saved["steps"]) if self.saved else {}
        self.replaying = False
        self._checked = self.saved is None
        self._reading = True
        self._cut_short = bool(self.saved and self.saved["cut_short"])
        self._deadline = time.monotonic() + REPLAY_S
        self._current = self._steps_taken = 0

    def begin(self, callbacks: list[Any]) -> None:
        self.callbacks = state.CallbackStates(self.adapter, callbacks)
        if not self.saved:
            return
        done = "had finished" if self.was_finished else f"had done {self.epoch} of {self.epochs} epochs"
        self.job.notice(f"resuming from {self.path}: this fit {done}")
        for callback in callbacks:
            if isinstance(callback, self.adapter.keras.callbacks.CSVLogger):  # It would wipe the earlier epochs' rows.
                callback.append = True

    def begin_epoch(self, epoch: int) -> None:
        self._current, self._steps_taken = epoch, 0
        self.replaying = bool(self.saved and epoch < self.saved["epoch"])

    def count_step(self) -> None:
        self._steps_taken += 1
        self._cut_short = bool(self.model.stop_training)

    def replay_step(self, iterator: DatasetIterator) -> Nest:
        if self._reading and (self.has_position or not self._checked or not self._steps_taken):
            batch = batches.skip_step(self.adapter, iterator)
            if not self._checked:
                self._build(batch)
                self._check_model()
            self._keep_to_deadline()
        elif self._steps_taken >= self.steps.get(self._current, 0) and not self._stopped_in_this_epoch():
            raise StopIteration
        self._steps_taken += 1
        self.model.stop_training = self._stopped_in_this_epoch() and self._steps_taken >= self.steps[self._current]
        return {}

    @property
    def replays_validation(self) -> bool:
        """A stream may draw from the random generator that shuffles the training input."""
        return self._reading and self.validates_on_stream

    def _build(self, batch: Batch) -> None:
        if self.adapter.has_own_strategy():  # Keras has done it.
            return
        if self.model.run_eagerly or tf.config.functions_run_eagerly():
            self.model.train_step(batch.data)  # It may not be traceable. What it learns here is overwritten.
        else:
            tracing.one_device_graph(self.adapter, Mode.TRAIN, batch)

    def end_epoch(self, epoch: int) -> None:
        if not self.replaying:
            self.epoch, self.steps[epoch] = epoch + 1, self._steps_taken
            self._save(finished=False)
        elif epoch + 1 == self.epoch:
            self.replaying = False
            self._restore()

    def end(self) -> None:
        if not self.was_finished:
            self._save(finished=True)
        elif self._checked:
            self._restore()  # Again, as Keras has just put averaged weights in place.

    def _stopped_in_this_epoch(self) -> bool:
        return bool(self._cut_short and self._current + 1 == self.epoch)

    def _keep_to_deadline(self) -> None:
        if any(agree(self.job, "replay", time.monotonic() > self._deadline)):
            self._reading = False
            self.job.notice(
                f"reading the finished epochs' input again takes over {REPLAY_S:g}s, so the rest is skipped; "
                "batches will come in another order than in an uninterrupted run"
            )

    def _check_model(self) -> None:
        if self.saved and not self._checked:
            checkpoint.check_same_model(self.job, self.path, self.saved["model"], state.describe(self.adapter))
        self._checked = True

    def _restore(self) -> None:
        assert self.saved
        self._check_model()
        for variable, value in zip(state.variables_of(self.adapter), self.saved["variables"]):
            variable.assign(value)
        self.callbacks.restore(self.saved["callbacks"])
        # A generator that runs on between epochs is some way ahead, and the replay has already put its state right.
        state.restore_random_state(
            self.adapter, self.saved["random"], of_input_too=not (self.reads_ahead and self._reading)
        )
        self.model.stop_training = self.saved["stopped"]

    def _save(self, finished: bool) -> None:
        self._check_model()
        # A script that answers SIGTERM by ending its fit has not finished it.
        interrupted = self.model.stop_training and Path(str(self.job.plan.fit_ledger), STOP_MARK).exists()
        if interrupted or not is_chief(self.job):
            return
        contents = {
            "fit": self.fit,
            "model": state.describe(self.adapter),
            "epoch": self.epoch,
            "steps": self.steps,
            "finished": finished,
            "stopped": bool(self.model.stop_training),
            "cut_short": self._cut_short,
            "variables": [variable.numpy() for variable in state.variables_of(self.adapter)],
            "random": state.random_state(self.adapter),
            "callbacks": self.callbacks.capture(),
        }
        checkpoint.save(self.job, self.path, contents)


def _is_stream(adapter: ModelAdapter, data: object) -> bool:
    streams = (tf.data.Dataset, tf.distribute.DistributedDataset, adapter.keras.utils.PyDataset, Iterator)
    return isinstance(data, streams) or hasattr(data, "batch_sampler")
