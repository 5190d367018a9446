"""Everything that the next epoch depends on, apart from the input: variables, random states and callbacks."""

from __future__ import annotations

import collections
import copy
import random
from typing import Any

import numpy as np
import tensorflow as tf

from tflaunch.inside import snapshot
from tflaunch.inside.compat import tensorflow as compat
from tflaunch.inside.compat.model import ModelAdapter
from tflaunch.inside.compat.protocols import Variable

LARGEST_COMPARED_BYTES = 1 << 20


def variables_of(adapter: ModelAdapter) -> list[Variable]:
    return [*adapter.training_variables(), *adapter.held_by_layers(tf.Variable)]


def describe(adapter: ModelAdapter) -> dict[str, list[str]]:
    """What makes this model this model, without the names that Keras numbers by order of creation."""
    layers = [
        " ".join(filter(None, [type(layer).__name__, getattr(getattr(layer, "activation", None), "__name__", "")]))
        for layer in adapter.layers()
    ]
    return {
        "layers": layers,
        "optimizers": [type(each).__name__ for each in adapter.inner_optimizers()],
        "variables": [f"{tf.as_dtype(each.dtype).name}{list(each.shape)}" for each in variables_of(adapter)],
    }


def random_state(adapter: ModelAdapter) -> dict[str, object]:
    operation_seeds, keras_seeds = compat.operation_seeds(), adapter.global_seed_state(create=False)
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "tensorflow": None if operation_seeds is None else operation_seeds.getstate(),
        "keras": None if keras_seeds is None else keras_seeds.numpy(),
    }


def restore_random_state(adapter: ModelAdapter, saved: dict[str, Any], *, of_input_too: bool) -> None:
    if saved["keras"] is not None and (keras_seeds := adapter.global_seed_state(create=True)) is not None:
        keras_seeds.assign(saved["keras"])
    if saved["tensorflow"] is not None and (operation_seeds := compat.operation_seeds()):
        operation_seeds.setstate(saved["tensorflow"])
    if of_input_too:
        random.setstate(saved["python"])
        np.random.set_state(saved["numpy"])


class CallbackStates:
    """The callbacks' plain attributes that training has changed. Their settings stay the script's to change."""

    def __init__(self, adapter: ModelAdapter, callbacks: list[object]) -> None:
        self._adapter = adapter
        stateless = (adapter.keras.callbacks.ProgbarLogger, adapter.keras.callbacks.CSVLogger)
        seen: collections.Counter[str] = collections.Counter()
        self._callbacks = {}
        for callback in callbacks:
            name = type(callback).__name__
            if not isinstance(callback, stateless):
                self._callbacks[f"{name} {seen[name]}"] = callback
            seen[name] += 1
        self._at_start = {
            key: {name: _summary(value) for name, value in _plain_attributes(callback).items()}
            for key, callback in self._callbacks.items()
        }

    def capture(self) -> dict[str, object]:
        return {
            key: {
                "attributes": {
                    name: value
                    for name, value in _plain_attributes(callback).items()
                    if name not in self._at_start[key] or self._at_start[key][name] != _summary(value)
                },
                "variables": {
                    name: [v.numpy() for v in held] for name, held in _held_variables(self._adapter, callback).items()
                },
                "monitoring": getattr(callback, "monitor_op", None) is not None,
            }
            for key, callback in self._callbacks.items()
        }

    def restore(self, saved: dict[str, Any]) -> None:
        for key in self._callbacks.keys() & saved.keys():
            callback, state = self._callbacks[key], saved[key]
            if state["monitoring"] and getattr(callback, "monitor_op", True) is None:
                # It flips the sign of min_delta, so it must not come after that is restored.
                self._adapter.set_up_monitoring(callback)
            for name, value in state["attributes"].items():
                # In place where possible: the script may hold the same list.
                present = getattr(callback, name, None)
                if isinstance(present, list) and isinstance(value, list):
                    present[:] = value
                elif isinstance(present, dict) and isinstance(value, dict):
                    present.clear()
                    present.update(value)
                else:
                    setattr(callback, name, copy.copy(value))
            for name, held in _held_variables(self._adapter, callback).items():
                for variable, value in zip(held, state["variables"].get(name, [])):
                    variable.assign(value)


def _plain_attributes(callback: object) -> dict[str, object]:
    return {name: value for name, value in vars(callback).items() if name != "params" and snapshot.is_plain(value)}


def _held_variables(adapter: ModelAdapter, callback: object) -> dict[str, list[Variable]]:
    kinds = (adapter.variable_type, tf.Variable)
    held = {name: value if isinstance(value, list) else [value] for name, value in vars(callback).items()}
    return {name: items for name, items in held.items() if items and all(isinstance(v, kinds) for v in items)}


def _summary(value: object) -> object:
    """Equal for equal values. A large array, such as held-out data, counts as unchanged while it is the same one."""
    if isinstance(value, np.ndarray):
        return id(value) if value.nbytes > LARGEST_COMPARED_BYTES else value.tobytes()
    if isinstance(value, dict):
        return {key: _summary(item) for key, item in value.items()}
    return [_summary(item) for item in value] if isinstance(value, (list, tuple)) else value
