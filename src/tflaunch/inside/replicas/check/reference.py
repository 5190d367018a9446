"""One device's result for a check's rows, and how far from it rounding alone may lead."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tflaunch.inside.compat.model import Mode
from tflaunch.inside.compat.protocols import Nest, Tensor
from tflaunch.inside.replicas.batches import Batch
from tflaunch.inside.replicas.check import observing
from tflaunch.inside.replicas.check.observing import Observed
from tflaunch.inside.replicas.check.rerun import Rerun
from tflaunch.inside.replicas.check.variables import Start, Variables
from tflaunch.inside.replicas.group import Task
from tflaunch.inside.replicas.tracing import Notes, Pass, TracedStep
from tflaunch.inside.watch.memory import is_out_of_memory

Option = TypeVar("Option")
# How far a weight is nudged to imitate rounding: about half a unit in the last place in half precision and TF32, and
# far more in float32, where sums in another order and other algorithms lose more than that.
NUDGE_BFLOAT16, NUDGE_FLOAT16, NUDGE_GPU, NUDGE_CPU = 2.0**-9, 2.0**-11, 2.0**-14, 2.0**-17
# Loss scaling starts so high that gradients may overflow.
DAMPINGS = (1.0, 2.0**-8, 2.0**-16)
NO_ROOM = "its rows do not fit in one GPU's memory"


class NoRoom(Exception):
    pass


class Traces:
    """A check's function, and an edited copy of each of its traces."""

    def __init__(self, step: Any, *, relaxes: bool = True) -> None:
        self._traced = TracedStep(step, relaxes=relaxes)
        self._reruns: dict[object, Rerun] = {}

    def rerun(self, rows: Batch, *more: Tensor) -> Rerun:
        concrete = self._traced.concrete(rows, *more)
        if concrete.name not in self._reruns:
            self._reruns[concrete.name] = Rerun(concrete)
        return self._reruns[concrete.name]

    def close(self) -> None:
        while self._reruns:
            self._reruns.popitem()[1].close()


class OneDevice(Traces):
    """The script's step as Keras would run it. `notes` and `log_names` are those of its latest trace."""

    def __init__(self, task: Task) -> None:
        super().__init__(self._step)
        self._task = task
        self.notes: Notes
        self.log_names: list[str] = []

    def _step(self, data: Nest, damping: Tensor) -> Nest:
        adapter, mode = self._task.adapter, self._task.mode
        self.notes = Notes(damping)
        with Pass(self._task, None, (), notes=self.notes).entered(), adapter.showing_batch_statistics():
            logs = adapter.step(mode)(data)
        named = logs if isinstance(logs, Mapping) else {"the step's result": logs}
        self.log_names = [str(name) for name in sorted(named) for _ in tf.nest.flatten(named[name])]
        return observing.of_outputs(logs) if mode is Mode.PREDICT else observing.of_pass(self.notes, logs)


class Reference:
    """In a cluster it is the chief's, so that every worker reaches the same verdict."""

    def __init__(self, task: Task, rerun: Rerun, rows: Batch, variables: Variables, start: Start) -> None:
        self.rows = rows
        self.start = start
        self._task = task
        self._rerun = rerun
        self._variables = variables
        self._nudge = _nudge(task, rerun.dtypes)
        self._gradient_sizes: dict[str, int] = {}
        for damping in DAMPINGS:
            self.damping = tf.constant(damping)
            self.values = {name: np.array(value) for name, value in self._run().items()}
            if self.is_finite or not self._gradient_sizes:
                break
        self._allowed = self._rounding()
        self._is_calibrated = False

    @property
    def is_finite(self) -> bool:
        return all(
            np.isfinite(value).all() for name, value in self.values.items() if name.startswith(("gradient", "output"))
        )

    @property
    def shows_gradients(self) -> bool:
        """Whether a wrong gradient would stand out: they are not all zero, nor lost in the rounding."""
        names = self._gradient_sizes
        return not names or any(self._allowed[name] < 0.3 * np.linalg.norm(self.values[name]) for name in names)

    def matches(self, name: str, options: Mapping[Option, Any]) -> list[Option]:
        """The options whose value, or every one of whose rows of values, is one device's."""
        found = [option for option, value in options.items() if self.distance(name, value) <= self._allowed[name]]
        if found or self._is_calibrated:
            return found
        self._calibrate()
        return self.matches(name, options)

    def distance(self, name: str, value: Any) -> float:
        expected = self.values[name]
        if np.shape(value)[-1:] != expected.shape:
            return math.inf
        with np.errstate(all="ignore"):
            same = (value == expected) | (np.isnan(value) & np.isnan(expected))
            distance = np.max(np.linalg.norm(np.where(same, 0, value - expected), axis=-1))
        return math.inf if np.isnan(distance) else float(distance)

    def _run(self, nudge: float = 0.0) -> Observed:
        self.start.apply(nudge)
        try:
            observed: Observed | str = self._observe()
        except tf.errors.OpError as error:
            observed = NO_ROOM if is_out_of_memory(error) else error.message
        chiefs, *others = answers = self._task.group.agree("check on one device", observed)
        if NO_ROOM in answers:
            raise NoRoom
        if isinstance(chiefs, str) or any(isinstance(each, str) for each in others):
            raise ValueError(observed if isinstance(observed, str) else "the check fails on another worker")
        return chiefs

    def _observe(self) -> Observed:
        tensors = self._rerun([self.rows.data, self.damping], self.start.stand_ins)
        self._gradient_sizes = {
            name: int(np.prod(each.dense_shape if isinstance(each, tf.IndexedSlices) else each.shape))
            for name, each in tensors.items()
            if name.startswith("gradient")
        }
        changes = {
            f"variable {number}": observing.change_of(each, self.start.value_of(each))
            for number, each in enumerate(self._variables.written)
            if id(each.handle) not in self._variables.optimized or each.trainable
        }
        return {**observing.sketches(tensors), **changes}

    def _rounding(self) -> dict[str, float]:
        lengths = {name: _length(value) for name, value in self.values.items()}
        # A gradient that is really zero is the rounding error of terms as large as the other gradients.
        sizes = self._gradient_sizes
        largest = max((lengths[name] / math.sqrt(size) for name, size in sizes.items() if size), default=0.0)
        allowed = {name: 8 * self._nudge * length for name, length in lengths.items()}
        for name in allowed:
            if name in sizes:
                allowed[name] += 2 * self._nudge * largest * math.sqrt(sizes[name])
            elif name.startswith("variable"):
                allowed[name] = self._rounding_of_change(name, lengths[name])
            elif name.startswith("shape"):
                allowed[name] = 0.0
            else:
                allowed[name] += 1e-6
        return allowed

    def _rounding_of_change(self, name: str, length: float) -> float:
        before = self.start.value_of(self._variables.written[int(name.split()[1])])
        after = _length(self.values[name] + observing.sketch(observing.start_of(before)))
        dtype = tf.as_dtype(np.asarray(before).dtype)
        # A small change to a large value is rounded to that value's last place.
        last_place = 0.0 if not dtype.is_floating else 2.0**-7 if dtype.size == 2 else 2.0**-22
        return 8 * self._nudge * min(length, after) + last_place * after + 2.0**-50 * length

    def _calibrate(self) -> None:
        """Also allow for how much the step itself magnifies rounding. A unit on the edge of a ReLU flips in one run."""
        self._is_calibrated = True
        runs = [self._run(sign * self._nudge) for sign in (1, -1)]
        for name in self._allowed:
            spread = max(self.distance(name, np.array(run[name])) for run in runs)
            self._allowed[name] += 4 * spread if math.isfinite(spread) else 0


def _length(value: Any) -> float:
    return float(np.linalg.norm(np.nan_to_num(value, posinf=0, neginf=0)))


def _nudge(task: Task, dtypes: set[int]) -> float:
    if tf.bfloat16.as_datatype_enum in dtypes:
        return NUDGE_BFLOAT16
    uses_tf32 = task.group.on_gpus and tf.config.experimental.tensor_float_32_execution_enabled()
    if uses_tf32 or tf.float16.as_datatype_enum in dtypes:
        return NUDGE_FLOAT16
    return NUDGE_GPU if task.group.on_gpus else NUDGE_CPU
