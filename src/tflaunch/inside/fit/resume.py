"""Saving a fit at each epoch's end, and picking it up again.

A resumed fit goes through its finished epochs with no training and no callbacks, and reads their input again. That
leaves shuffles, generators and augmentation where they were, whatever the input is made of.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tflaunch.inside import cluster, state
from tflaunch.inside.fit import batches, checkpoint, identity, parts, training_state
from tflaunch.protocol.handoff import STOP_MARK

# Past this, getting back to work matters more than reading the same batches as an uninterrupted run.
REPLAY_S = 120.0
STREAMS = (tf.data.Dataset, tf.distribute.DistributedDataset, keras.utils.PyDataset, Iterator)


class Resumer:
    @classmethod
    def for_fit(cls, model: Any, arguments: dict[str, Any], shared_by_workers: bool) -> Resumer | None:
        if parts.overrides(model, "make_train_function"):
            state.notice("warning: checkpoint.dir does not cover a model with its own make_train_function")
            return None
        plan = state.plan
        assert plan.checkpoint_dir and plan.fit_ledger
        if plan.peers and not shared_by_workers:
            state.notice("warning: checkpoint.dir does not cover workers that each train a model of their own")
            return None
        folder, fit = Path(plan.checkpoint_dir), identity.identify(model, arguments)
        name = identity.claim(folder, Path(plan.fit_ledger), fit) if cluster.is_chief() else None
        return cls(model, arguments, folder / cluster.agree("fit", name)[0], fit)

    def __init__(self, model: Any, arguments: dict[str, Any], path: Path, fit: dict[str, Any]) -> None:
        self.model = model
        self.path = path
        self.fit = fit
        self.epochs = arguments["epochs"]
        runs_on = arguments["steps_per_epoch"] is not None
        # Arrays come in the same order every epoch, so there is nothing to read again unless an epoch ends midway.
        self.has_position = runs_on or _is_stream(arguments["x"])
        self.reads_ahead = runs_on and _is_stream(arguments["x"])
        self.validates_on_stream = _is_stream(arguments["validation_data"])
        self.saved = checkpoint.load(path)
        self.epoch = self.saved["epoch"] if self.saved else 0
        if len(set(cluster.agree("checkpoint", self.epoch))) > 1:
            checkpoint.refuse(path, "the workers see different versions of it")
        if self.epoch > self.epochs:
            checkpoint.refuse(path, f"it has {self.epoch} epochs, and this fit asks for {self.epochs}")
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
        self.callbacks = training_state.CallbackStates(callbacks)
        if not self.saved:
            return
        done = "had finished" if self.was_finished else f"had done {self.epoch} of {self.epochs} epochs"
        state.notice(f"resuming from {self.path}: this fit {done}")
        for callback in callbacks:
            if isinstance(callback, keras.callbacks.CSVLogger):  # It would wipe the earlier epochs' rows.
                callback.append = True

    def begin_epoch(self, epoch: int) -> None:
        self._current, self._steps_taken = epoch, 0
        self.replaying = bool(self.saved and epoch < self.saved["epoch"])

    def count_step(self) -> None:
        self._steps_taken += 1
        self._cut_short = bool(self.model.stop_training)

    def replay_step(self, iterator: Any) -> dict[str, Any]:
        if self._reading and (self.has_position or not self._checked):
            batch = batches.skip_step(iterator, self.model)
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

    def _build(self, batch: Any) -> None:
        if self.model._distribute_strategy is not None:  # Keras has done it.
            return
        if self.model.run_eagerly or tf.config.functions_run_eagerly():
            self.model.train_step(batch)  # It may not be traceable. What it learns here is overwritten.
        else:
            parts.trace_plainly(self.model, batch, training=True)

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
        if any(cluster.agree("replay", time.monotonic() > self._deadline)):
            self._reading = False
            state.notice(
                f"reading the finished epochs' input again takes over {REPLAY_S:g}s, so the rest is skipped; "
                "batches will come in another order than in an uninterrupted run"
            )

    def _check_model(self) -> None:
        if self.saved and not self._checked:
            checkpoint.check_same_model(self.path, self.saved["model"], training_state.describe(self.model))
        self._checked = True

    def _restore(self) -> None:
        assert self.saved
        self._check_model()
        for variable, value in zip(training_state.variables_of(self.model), self.saved["variables"], strict=True):
            variable.assign(value)
        self.callbacks.restore(self.saved["callbacks"])
        # A generator that runs on between epochs is some way ahead, and the replay has already put its state right.
        training_state.restore_random_state(self.saved["random"], of_input_too=not (self.reads_ahead and self._reading))
        self.model.stop_training = self.saved["stopped"]

    def _save(self, finished: bool) -> None:
        self._check_model()
        # A script that answers SIGTERM by ending its fit has not finished it.
        interrupted = self.model.stop_training and Path(str(state.plan.fit_ledger), STOP_MARK).exists()
        if interrupted or not cluster.is_chief():
            return
        contents = {
            "fit": self.fit,
            "model": training_state.describe(self.model),
            "epoch": self.epoch,
            "steps": self.steps,
            "finished": finished,
            "stopped": bool(self.model.stop_training),
            "cut_short": self._cut_short,
            "variables": [variable.numpy() for variable in training_state.variables_of(self.model)],
            "random": training_state.random_state(),
            "callbacks": self.callbacks.capture(),
        }
        checkpoint.save(self.path, contents)


def _is_stream(data: Any) -> bool:
    return isinstance(data, STREAMS) or hasattr(data, "batch_sampler")
