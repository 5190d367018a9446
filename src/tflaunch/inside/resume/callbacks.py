"""What training builds up in callbacks. Their settings stay the script's, and their clock readings the process's."""

from __future__ import annotations

import collections
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tflaunch.inside import snapshot
from tflaunch.inside.compat.model import ModelAdapter
from tflaunch.inside.compat.protocols import Variable
from tflaunch.inside.job import Job
from tflaunch.inside.resume import clocks, ownership, places
from tflaunch.inside.resume.digest import GENERATORS, random_state_of

SAMPLED_ELEMENTS = 4096
DEEPEST_HELPER = 3


class CallbackStates:
    """Make this before `on_train_begin`, and call `note_begun` after it."""

    def __init__(self, job: Job, adapter: ModelAdapter, callbacks: list[object]) -> None:
        self._job = job
        self._adapter = adapter
        stateless = (adapter.keras.callbacks.ProgbarLogger, adapter.keras.callbacks.CSVLogger)
        seen: collections.Counter[str] = collections.Counter()
        self._callbacks = {}
        for callback in callbacks:
            name = type(callback).__name__
            if not isinstance(callback, stateless):
                self._callbacks[f"{name} {seen[name]}"] = callback
            seen[name] += 1
        self._given = self._begun = self._summaries()

    def note_begun(self) -> None:
        self._begun = self._summaries()

    def covered(self) -> list[object]:
        """The callbacks, and the helpers, containers and variables that are saved with them."""
        things: list[object] = []
        for callback in self._callbacks.values():
            things += _with_helpers(callback)
            for _, value in _attributes(callback):
                things += [value] if isinstance(value, (list, dict, set, collections.deque, np.ndarray)) else []
                # Keras 2 lists no variables of a model that is not built.
                is_listed = self._adapter.model.built and getattr(value, "built", True)
                things += self._variables(value) if is_listed else []
        return things

    def capture(self, *, finished: bool = False) -> dict[str, object]:
        """A finished fit gets no `on_train_begin` when it is skipped, so what that has set is then saved too."""
        return {key: self._capture(key, finished) for key in self._callbacks}

    def hold(self) -> dict[str, object]:
        """The attributes as they are, without copies of arrays, for a `restore` that follows soon."""
        held = {}
        for key, callback in self._callbacks.items():
            values = {path: value for path, value in _attributes(callback) if snapshot.is_plain(value)}
            values = {
                path: copy.copy(value) if isinstance(value, (list, dict)) else value for path, value in values.items()
            }
            held[key] = {"attributes": values, "variables": {}, "monitoring": False}
        return dict(held)

    def restore(self, saved: dict[str, Any]) -> None:
        for key in self._callbacks.keys() & saved.keys():
            callback, state = self._callbacks[key], saved[key]
            if state["monitoring"] and getattr(callback, "monitor_op", True) is None:
                # It flips the sign of min_delta, so it must not come after that is restored.
                self._adapter.set_up_monitoring(callback)
            for path, value in state["attributes"].items():
                *helpers, name = path.split(".")
                owner = callback
                for helper in helpers:
                    owner = getattr(owner, helper, None)
                is_clock = path in state.get("clocks", ()) and clocks.is_reading(getattr(owner, name, None))
                if owner is not None and not is_clock:
                    present = getattr(owner, name, None)
                    setattr(owner, name, places.revived(present, value, state.get("kinds", {}).get(path)))
            for path, values in state["variables"].items():
                held = self._variables(dict(_attributes(callback)).get(path))
                if not held:
                    self._job.notice(f"warning: {key.split()[0]}.{path} is not restored, as it has no variables yet")
                for variable, value in zip(held, values):
                    variable.assign(value)

    def _summaries(self) -> dict[str, dict[str, object]]:
        return {
            key: {path: _summary(value) for path, value in _attributes(each)} for key, each in self._callbacks.items()
        }

    def _capture(self, key: str, finished: bool) -> dict[str, object]:
        callback = self._callbacks[key]
        attributes, kinds, variables = {}, {}, {}
        for path, value in _attributes(callback):
            summary = _summary(value)
            is_built_up = path not in self._begun[key] or summary != self._begun[key][path]
            if held := self._variables(value):
                variables[path] = [variable.numpy() for variable in held]
            elif is_built_up or (finished and summary != self._given[key].get(path, self)):
                if snapshot.is_plain(plain := places.as_plain(value)):
                    attributes[path], kinds[path] = plain, places.kind_of(value)
                elif is_built_up and not self._adapter.is_built_in(callback) and path != "monitor_op":
                    self._job.notice(
                        f"warning: {type(callback).__name__}.{path} cannot be saved, so a resumed fit continues "
                        "without it; to have it saved, keep it as numbers, text, arrays, or lists and dicts of them"
                    )
        return {
            "attributes": attributes,
            "kinds": kinds,
            "clocks": [path for path, value in attributes.items() if clocks.is_reading(value)],
            "variables": variables,
            "monitoring": getattr(callback, "monitor_op", None) is not None,
        }

    def _variables(self, value: Any) -> list[Variable]:
        keras = self._adapter.keras
        if isinstance(
            value, (keras.layers.Layer, keras.metrics.Metric)
        ):  # Such as a copy of the model to average into.
            own = set(map(id, self._adapter.training_variables()))
            is_trained = value is self._adapter.model or not own.isdisjoint(map(id, value.variables))
            return [] if is_trained else list(value.variables)
        items = value if isinstance(value, list) else [value]
        return items if all(isinstance(item, (self._adapter.variable_type, tf.Variable)) for item in items) else []


def _attributes(owner: object, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """With those of the script's own helper objects, as `helper.name`."""
    for name, value in list(vars(owner).items()):
        if _is_helper(value) and depth < DEEPEST_HELPER:
            yield from ((f"{name}.{path}", inner) for path, inner in _attributes(value, depth + 1))
        elif depth or name != "params":
            yield name, value


def _with_helpers(owner: object, depth: int = 0) -> Iterator[object]:
    yield owner
    for helper in filter(_is_helper, vars(owner).values()) if depth < DEEPEST_HELPER else ():
        yield from _with_helpers(helper, depth + 1)


def _is_helper(value: object) -> bool:
    return all(map(ownership.is_users, type(value).__mro__[:-1])) and hasattr(value, "__dict__")


def _summary(value: Any, depth: int = 0) -> object:
    """Equal while the value is unchanged. Of a large array, such as held-out data, only a sample is looked at."""
    if isinstance(value, np.ndarray):
        is_large = value.size > SAMPLED_ELEMENTS
        return is_large and id(value), value.flat[:: value.size // SAMPLED_ELEMENTS + 1].tobytes()
    if isinstance(value, GENERATORS):
        return _summary(random_state_of(value))
    if isinstance(value, dict) and depth < snapshot.DEEPEST:
        return {key: _summary(item, depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple, set, collections.deque)) and depth < snapshot.DEEPEST:
        return [_summary(item, depth + 1) for item in value]
    return repr(value) if snapshot.is_plain(value) else places.Same(value)
