"""The variables that a step uses, and what its trace tells of how they change."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tflaunch.inside.compat import graphs
from tflaunch.inside.compat.protocols import Graph, Storage
from tflaunch.inside.replicas.check.rerun import is_noise
from tflaunch.inside.replicas.collectives import EXCHANGED
from tflaunch.inside.replicas.group import Task
from tflaunch.inside.replicas.metrics import leaf_metrics
from tflaunch.inside.replicas.mirrors import Mirrors, copy_on
from tflaunch.inside.replicas.tracing import Notes

# Far more than rounding, and too little to change what the step does with its rows.
SHIFT = 0.02


def key(variable: Storage) -> int:
    return id(variable.handle)


def is_random_state(variable: Storage) -> bool:
    return "seed_generator_state" in variable.name or "StateVar" in variable.name


class Variables:
    """Read from the trace of one device's step. Sets and dicts hold each variable's `key`."""

    def __init__(self, task: Task, graph: Graph, notes: Notes) -> None:
        adapter = task.adapter
        of_optimizers = [each for optimizer, _ in notes.updates for each in adapter.variables_of(optimizer)]
        self.metrics = {
            key(adapter.storage(each)): m for m in leaf_metrics(adapter.model.metrics) for each in m.variables
        }
        owned = [
            *adapter.training_variables(),
            *of_optimizers,
            *(v for m in self.metrics.values() for v in m.variables),
        ]
        self.of_keras: dict[int, Any] = {key(adapter.storage(each)): each for each in owned}
        known = {key(each): each for each in (*graph.variables, *map(adapter.storage, owned))}
        written = set(map(id, graphs.written_handles(graph)))
        self.used = [known[id(handle)] for handle, _ in graph.captures if id(handle) in known]
        self.written = [each for each in self.used if key(each) in written]
        self.writes_unknown = bool(written - known.keys())
        # These follow from the gradients, which are compared instead: Adam hides a wrong scale and magnifies rounding.
        given = [weight for _, weights in notes.updates for weight in weights]
        slots = [adapter.storage(each) for each in of_optimizers if "learning_rate" not in each.name]
        self.optimized = set(map(key, given + slots))

    def name(self, variable: Storage) -> str:
        return str(getattr(self.of_keras.get(key(variable)), "path", variable.name)).partition(":")[0]


def changed_by_rows(graph: Graph, parts: int | None = None) -> set[int]:
    """The keys of the variables whose new value depends on a replica's own rows or noise, in the replicas' trace.

    `parts` is how many of the trace's first arguments are the rows, if not all are.
    """
    handles = {placeholder.name: id(outer) for outer, placeholder in graph.captures}
    own = {each.name for each in graph.inputs[:parts]} - handles.keys()
    for operation in graph.get_operations():
        if EXCHANGED not in operation.name and (
            is_noise(operation.type) or any(each.name in own for each in operation.inputs)
        ):
            own.update(each.name for each in (*operation.outputs, *graphs.written_inputs(operation)))
    return {handles[name] for name in own & handles.keys()}


class Start:
    """The values that each run of a check starts from, kept on the host."""

    def __init__(self, task: Task, variables: Variables) -> None:
        self._mirrors = task.job.state(Mirrors)
        self._variables = variables
        self._saved: dict[int, tuple[Storage, Any]] = {}
        # The variables that the step only reads are never changed, as another thread may be using the model.
        self.stand_ins: dict[int, Storage] = {}
        self._shift = 0.0
        self._written = set(map(key, variables.written))
        # A weight or a factor that is zero for now would hide the part of the step behind it.
        self._filled = {
            key(each)
            for each in variables.used
            if each.dtype.is_floating
            and (each.trainable or key(each) not in self._written)
            and key(each) not in variables.metrics
            and not np.any(each.numpy())
        }
        self._nudged = {key(each) for each in variables.used if each.trainable and each.dtype.is_floating}
        self._save(self._written | self._filled)

    def value_of(self, variable: Storage) -> Any:
        value = self._saved[key(variable)][1]
        value = _noise(value, 0.01, offset=0.02) if key(variable) in self._filled else value
        return _scaled(value, self._shift) if self._shift and key(variable) in self._nudged else value

    def shift(self) -> None:
        """From now on, start from weights that are a little different."""
        self._save(self._nudged)
        self._shift += SHIFT

    def apply(self, nudge: float = 0.0) -> None:
        """Set the variables, with each weight off by about this fraction."""
        self._save(self._nudged if nudge else ())
        for variable, _ in self._saved.values():
            value = self.value_of(variable)
            self._assign(variable, _scaled(value, nudge) if nudge and key(variable) in self._nudged else value)

    def restore(self) -> None:
        for variable, value in self._saved.values():
            if key(variable) in self._written:
                variable.assign(value, read_value=False)
            self._mirrors.refresh([variable])

    def _save(self, keys: Iterable[int]) -> None:
        wanted = set(keys) - self._saved.keys()
        self._saved.update({key(each): (each, each.numpy()) for each in self._variables.used if key(each) in wanted})

    def _assign(self, variable: Storage, value: Any) -> None:
        if key(variable) not in self._written and key(variable) not in self.stand_ins:
            self.stand_ins[key(variable)] = copy_on(variable.device, variable)
        first, *others = self._mirrors.copies_of(variable)
        for copy in (self.stand_ins.get(key(variable), first), *others):
            with tf.device(copy.device):
                copy.assign(value, read_value=False)


def _scaled(value: Any, fraction: float) -> Any:
    return (value * _noise(value, fraction, 1.0, "float32")).astype(value.dtype)


def _noise(like: Any, size: float, offset: float, dtype: Any = None) -> Any:
    draws = np.random.default_rng(np.size(like)).random(np.shape(like), dtype="float32")
    return np.asarray(offset + size * (4 * draws - 2), dtype or like.dtype)


@contextlib.contextmanager
def python_random_state_kept() -> Iterator[None]:
    """For a step that calls Python. Otherwise this is not done, as the input's thread may be drawing numbers."""
    states = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
