"""What a fit's checkpoint holds: taking it from the running fit, and putting it back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tflaunch.inside import snapshot
from tflaunch.inside.compat import checkpoints as compat
from tflaunch.inside.compat.model import ModelAdapter
from tflaunch.inside.compat.protocols import CallbackList, Nest, Variable
from tflaunch.inside.job import Job
from tflaunch.inside.resume import format as checkpoint
from tflaunch.inside.resume import position, state, version1
from tflaunch.inside.resume.callbacks import CallbackStates
from tflaunch.inside.resume.identity import FitIdentity
from tflaunch.inside.resume.model_files import ModelFiles
from tflaunch.inside.resume.side_effects import UNSAVED, CallbackEffects

LARGE_BYTES = 1 << 20


class FitState:
    def __init__(
        self, job: Job, adapter: ModelAdapter, callbacks: CallbackList, identity: FitIdentity, arguments: dict[str, Any]
    ) -> None:
        self._job = job
        self._adapter = adapter
        self._callback_list = callbacks
        self._identity = identity
        identity.drawn[UNSAVED] = ""
        self._epochs = arguments["epochs"]
        self.callbacks = CallbackStates(job, adapter, callbacks.callbacks)
        covered = [*self.callbacks.covered(), *state.variables_of(adapter), *state.metrics_of(adapter)]
        inputs = [arguments["x"], arguments["validation_data"]]
        self.effects = CallbackEffects(job, callbacks.callbacks, inputs, covered)
        self._runs_python = any(position.is_python_stream(adapter, each) for each in inputs) or any(
            digest.runs_python for digest in (identity.input, identity.validation)
        )
        self._files = ModelFiles(job, adapter, callbacks.callbacks)
        # The step's variables that neither the model nor its metrics have.
        self.outside: list[Variable] = []
        # The epoch in progress, the calls of the step function in it, and those in each earlier one.
        self._epoch = self._step = 0
        self._steps: dict[int, int] = {}
        self._cut_short = False
        self.logs: Nest = {}
        # What Keras gave the callbacks at each epoch's end.
        self.epoch_logs: dict[int, dict[str, object]] = {}
        self.first_shapes: list[list[int]] | None = None
        # Python's random state at the start of each epoch before which a callback drew from it.
        self.draws: dict[int, dict[str, object]] = {}
        # The same after an epoch's end, as Keras 2 shuffles a Sequence between the two.
        self.draws_at_end: dict[int, dict[str, object]] = {}
        self._before_callbacks: bytes | None = None

    @property
    def calls(self) -> int:
        return sum(self._steps.values()) + self._step

    def add_outside(self, used: Iterable[Variable]) -> None:
        self.outside = state.without(self._adapter, used, self._variables())

    def move_to(self, epoch: int, step: int) -> None:
        self._epoch, self._step = epoch, step
        self._cut_short = bool(self._adapter.model.stop_training)

    def end_epoch(self, epoch: int, steps: int) -> None:
        self._epoch, self._step, self._steps[epoch] = epoch + 1, 0, steps

    @contextlib.contextmanager
    def noting_logs(self, epoch: int) -> Iterator[None]:
        """Around `on_epoch_end`. An epoch need not have every metric, as with validation_freq."""
        kind = self._adapter.keras.callbacks.History
        history = next(each.history for each in self._callback_list.callbacks if isinstance(each, kind))
        before = {name: len(values) for name, values in history.items()}
        yield
        logs = {name: values[-1] for name, values in history.items() if len(values) > before.get(name, 0)}
        self.epoch_logs[epoch] = {name: value for name, value in logs.items() if snapshot.is_plain(value)}

    def watch_draws(self) -> None:
        self._before_callbacks = _as_bytes(state.python_random_state())

    def note_draws(self, epoch: int, at_end: bool = False) -> None:
        """Callbacks do not run while the input is read again, so what they drew has to be made up for."""
        if self._before_callbacks != _as_bytes(present := state.python_random_state()):
            (self.draws_at_end if at_end else self.draws)[epoch] = present

    def capture(self, interrupted: bool = False) -> dict[str, Any]:
        compat.finish_callbacks(self._callback_list)
        variables = self._variables()
        logs = tf.nest.map_structure(lambda log: log.numpy() if hasattr(log, "numpy") else log, self.logs)
        return {
            "fit": self._identity.as_saved(),
            "epochs": self._epochs,
            "epoch": self._epoch,
            "step": self._step,
            "steps": dict(self._steps),
            "finished": False,
            "stopped": bool(self._adapter.model.stop_training) and not interrupted,
            "cut_short": self._cut_short and not interrupted,
            "logs": logs if snapshot.is_plain(logs) else {},
            "epoch_logs": dict(self.epoch_logs),
            "first_shapes": self.first_shapes,
            "shapes": state.shapes_of(variables),
            "variables": [variable.numpy() for variable in variables],
            "random": state.random_state(self._adapter),
            "draws": dict(self.draws),
            "draws_at_end": dict(self.draws_at_end),
            "callbacks": self.callbacks.capture(),
            "effects": self.effects.capture(self._runs_python),
            "files": self._files.capture(finished=False),
        }

    def finished(self, last_epoch: dict[str, Any]) -> dict[str, Any]:
        """The last epoch's contents, with what has changed since. Write it at once: it refers to live variables."""
        variables, changed = self._variables(), {}
        if state.shapes_of(variables) != last_epoch["shapes"]:
            last_epoch = self.capture()
        for number, (variable, before) in enumerate(zip(variables, last_epoch["variables"])):
            if not np.array_equal(value := variable.numpy(), before):
                changed[number] = snapshot.Later(variable.numpy) if np.asarray(value).nbytes > LARGE_BYTES else value
        final = {
            "variables": changed,
            "random": state.random_state(self._adapter),
            "callbacks": self.callbacks.capture(finished=True),
        }
        final["effects"] = effects = self.effects.capture(self._runs_python)
        fit = last_epoch["fit"]
        if set(effects["unsaved"]) - set(self._identity.changed_by_callbacks):
            fit = {**fit, "drawn": {**fit["drawn"], UNSAVED: "some"}}
        files = self._files.capture(finished=True)
        return {**last_epoch, "fit": fit, "finished": True, "final": final, "files": files}

    def hold(self) -> Callable[[], None]:
        """Returns a function that undoes what validation changes. Nothing large is copied for that."""
        trained = [
            *self._adapter.model.trainable_weights,
            *(v for each in self._adapter.optimizers() for v in self._adapter.variables_of(each)),
        ]
        variables = state.without(self._adapter, self._variables(), trained)
        held = [(each, tf.convert_to_tensor(each)) for each in variables if np.prod(each.shape) < LARGE_BYTES // 16]
        callbacks, random = self.callbacks.hold(), state.random_state(self._adapter)

        def undo() -> None:
            for variable, value in held:
                variable.assign(value)
            self.callbacks.restore(callbacks)
            state.restore_random_state(self._adapter, random, of_input_too=True)

        return undo

    def adopt(self, saved: dict[str, Any], path: Path) -> None:
        """Take the checkpoint's position. The model must be built."""
        if saved["version"] == 1:
            other = checkpoint.first_difference(saved["model"], version1.describe(self._adapter))
        else:
            other = checkpoint.first_difference(
                {"variables": saved["shapes"]}, {"variables": state.shapes_of(self._variables())}
            )
        if other:
            checkpoint.refuse(self._job, path, other)
        self._epoch, self._step, self._steps = saved["epoch"], saved["step"], dict(saved["steps"])
        self._cut_short, self.logs, self.draws = saved["cut_short"], saved.get("logs", {}), saved.get("draws", {})
        self.effects.adopt(saved.get("effects", {}))
        self._files.restore(saved.get("files", []))
        self.epoch_logs, self.draws_at_end = saved.get("epoch_logs", {}), saved.get("draws_at_end", {})
        self.logs = tf.nest.map_structure(tf.convert_to_tensor, self.logs)

    def restore(self, saved: dict[str, Any]) -> None:
        variables = version1.variables_of(self._adapter) if saved["version"] == 1 else self._variables()
        for variable, value in zip(variables, saved["variables"]):
            variable.assign(value)
        self.callbacks.restore(saved["callbacks"])
        self.effects.restore_variables(saved.get("effects", {}))

    def restore_finished(self, saved: dict[str, Any], of_input_too: bool) -> None:
        final = saved.get("final") or {**saved, "variables": {}}
        values = [final["variables"].get(number, value) for number, value in enumerate(saved["variables"])]
        self.restore(
            {**saved, "variables": values, "callbacks": final["callbacks"], "effects": final.get("effects", {})}
        )
        state.restore_random_state(self._adapter, final["random"], of_input_too=of_input_too)

    def _variables(self) -> list[Variable]:
        adapter = self._adapter
        return state.without(adapter, [*state.variables_of(adapter), *state.metrics_of(adapter), *self.outside], [])


def _as_bytes(random_state: dict[str, Any]) -> bytes:
    numpy = random_state["numpy"]["state"]
    return bytes(
        random_state["python"][1].tobytes()
        + repr(numpy.get("pos")).encode()
        + np.asarray(numpy.get("key", 0)).tobytes()
    )
