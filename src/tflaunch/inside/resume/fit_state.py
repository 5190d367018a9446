"""What a fit's checkpoint holds: taking it from the running fit, and putting it back."""

from __future__ import annotations

import contextlib
import functools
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
from tflaunch.inside.microbatches import Microbatches
from tflaunch.inside.resume import format as checkpoint
from tflaunch.inside.resume import loops, state
from tflaunch.inside.resume.effects import Effects
from tflaunch.inside.resume.model_files import ModelFiles

LARGE_BYTES = 1 << 20


class FitState:
    """Make this before `on_train_begin`. `inputs` are the Python objects that the input comes from."""

    def __init__(self, job: Job, adapter: ModelAdapter, callbacks: CallbackList, inputs: list[object]) -> None:
        self._job = job
        self._adapter = adapter
        self._callback_list = callbacks
        self._watch = functools.partial(Effects, job, adapter, callbacks.callbacks, inputs)
        # A resumed fit gets `on_train_begin` again, but one that is skipped needs what that has set.
        self.effects = self._since_call = self._watch()
        # By an event and its epoch, what that has changed in the input.
        self._events: dict[tuple[str, int], list[dict[str, Any]]] = {}
        self._unsaved: set[str] = set()
        self._draws_at_start = loops.seeded_draws(job)
        # The callbacks that differ from those of the checkpoint, and so get none of their saved state.
        self.changed_callbacks: list[str] = []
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

    def note_begun(self) -> None:
        self.effects = self._watch()

    @contextlib.contextmanager
    def in_handler(self) -> Iterator[None]:
        with self._since_call.changes.in_handler(), self.effects.changes.in_handler():
            yield

    @contextlib.contextmanager
    def noting(self, event: str, epoch: int = 0) -> Iterator[None]:
        with self.effects.in_event() as entries:
            yield
        # So that the file does not grow with the epochs, only the latest of a list or an array is kept.
        large = {each["place"] for each in entries if isinstance(each.get("value"), (list, dict, np.ndarray))}
        kept = ((key, [each for each in old if each["place"] not in large]) for key, old in self._events.items())
        self._events = {key: each for key, each in (*kept, ((event, epoch), entries)) if each}

    def redo(self, event: str, epoch: int = 0) -> None:
        if entries := self._events.get((event, epoch)):
            with self.effects.in_event():
                self.effects.changes.restore(entries)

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
        effects = self._capture(self.effects)
        return {
            "epoch": self._epoch,
            "step": self._step,
            "steps": dict(self._steps),
            "finished": False,
            "stopped": bool(self._adapter.model.stop_training) and not interrupted,
            "cut_short": self._cut_short and not interrupted,
            "logs": logs if snapshot.is_plain(logs) else {},
            "epoch_logs": dict(self.epoch_logs),
            "first_shapes": self.first_shapes,
            "pieces": self._job.state(Microbatches).needed.get(self._adapter.model, 1),
            "shapes": state.shapes_of(variables),
            "variables": [variable.numpy() for variable in variables],
            "random": state.random_state(self._job, self._adapter),
            "draws": dict(self.draws),
            "draws_at_end": dict(self.draws_at_end),
            "effects": effects,
            "events": dict(self._events),
            "unsaved": sorted(self._unsaved),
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
            "random": state.random_state(self._job, self._adapter),
            "effects": self._capture(self._since_call),
        }
        ending = {"final": final, "unsaved": sorted(self._unsaved), "files": self._files.capture(finished=True)}
        return {**last_epoch, "finished": True, **ending}

    def hold(self) -> Callable[[], None]:
        """Returns a function that undoes what validation changes. Nothing large is copied for that."""
        trained = [
            *self._adapter.model.trainable_weights,
            *(v for each in self._adapter.optimizers() for v in self._adapter.variables_of(each)),
        ]
        variables = state.without(self._adapter, self._variables(), trained)
        held = [(each, tf.convert_to_tensor(each)) for each in variables if np.prod(each.shape) < LARGE_BYTES // 16]
        random = state.random_state(self._job, self._adapter)
        callbacks = [(each, _shallow_copy(vars(each))) for each in self._callback_list.callbacks]

        def undo() -> None:
            for variable, value in held:
                variable.assign(value)
            for callback, attributes in callbacks:
                for name, (value, contents) in attributes.items():
                    if contents is not None:
                        value.clear()
                        value.extend(contents) if isinstance(value, list) else value.update(contents)
                    vars(callback)[name] = value
            state.restore_random_state(self._job, self._adapter, random, of_input_too=True)

        return undo

    def adopt(self, saved: dict[str, Any], path: Path) -> None:
        """Take the checkpoint's position. The model must be built."""
        if state.shapes_of(self._variables_for(saved)) != saved["shapes"]:
            checkpoint.refuse(self._job, path, "it is of a model with other variables")
        self._epoch, self._step, self._steps = saved["epoch"], saved["step"], dict(saved["steps"])
        self._cut_short, self.draws, self.draws_at_end = saved["cut_short"], saved["draws"], saved["draws_at_end"]
        self._events, self._unsaved, self.epoch_logs = saved["events"], set(saved["unsaved"]), saved["epoch_logs"]
        self._files.restore(saved["files"])
        self._job.state(Microbatches).needed[self._adapter.model] = saved.get("pieces", 1)
        self.logs = tf.nest.map_structure(tf.convert_to_tensor, saved["logs"])

    def restore(self, saved: dict[str, Any], *, lost_too: bool = True) -> None:
        for variable, value in zip(self._variables_for(saved), saved["variables"]):
            variable.assign(value)
        self.effects.restore(saved["effects"], self.changed_callbacks, lost_too=lost_too)

    def restore_finished(self, saved: dict[str, Any], of_input_too: bool) -> None:
        final = saved["final"]
        values = [final["variables"].get(number, value) for number, value in enumerate(saved["variables"])]
        self.restore({**saved, "variables": values, "effects": final["effects"]})
        self.effects.restore_input(final["effects"])
        state.restore_random_state(self._job, self._adapter, final["random"], of_input_too=of_input_too)

    def _capture(self, effects: Effects) -> dict[str, Any]:
        saved, unsaved = effects.capture()
        self._unsaved.update(unsaved)
        if loops.seeded_draws(self._job) > self._draws_at_start:
            self._unsaved.add(loops.SEEDED_DRAWS)
        return saved

    def _variables_for(self, saved: dict[str, Any]) -> list[Variable]:
        return state.in_version_1_order(self._adapter) if saved.get("in_version_1_order") else self._variables()

    def _variables(self) -> list[Variable]:
        adapter = self._adapter
        return state.without(adapter, [*state.variables_of(adapter), *state.metrics_of(adapter), *self.outside], [])


def _shallow_copy(attributes: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    return {name: (each, each.copy() if type(each) in (list, dict) else None) for name, each in attributes.items()}


def _as_bytes(random_state: dict[str, Any]) -> bytes:
    numpy = random_state["numpy"]["state"]
    return bytes(
        random_state["python"][1].tobytes()
        + repr(numpy.get("pos")).encode()
        + np.asarray(numpy.get("key", 0)).tobytes()
    )
