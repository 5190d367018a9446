"""A fit's key: checksums of its step, starting weights, input and arguments, and of the values that its code holds."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import types
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tflaunch.inside import ownership
from tflaunch.inside.compat import checkpoints as compat
from tflaunch.inside.compat.checkpoints import UNCOMPARED_SETTINGS
from tflaunch.inside.compat.definitions import Definition
from tflaunch.inside.compat.model import Mode, ModelAdapter
from tflaunch.inside.compat.protocols import Nest, Variable
from tflaunch.inside.compat.tensorflow import global_seed
from tflaunch.inside.job import Job
from tflaunch.inside.replicas import tracing
from tflaunch.inside.replicas.batches import Batch
from tflaunch.inside.replicas.step_function import StepFunction
from tflaunch.inside.resume import state
from tflaunch.inside.resume.recognition import CHANCE, INPUT_VALUE, OUTPUT, VALUE
from tflaunch.inside.resume.values.digest import SCALARS, Digest, checksum, config_of, is_drawn, is_variable
from tflaunch.inside.resume.values.reach import Holder, Reach, attributes_of
from tflaunch.inside.watch.hooks import watcher_of

# These change what fit prints or how fast it reads, or are compared in another way.
UNCOMPARED_ARGUMENTS = ("verbose", "workers", "max_queue_size", "use_multiprocessing", "epochs", "callbacks", "self")
INPUT_ARGUMENTS = ("x", "y", "sample_weight")
# Keras's own callbacks that only report.
REPORTING_CALLBACKS = ("History", "ProgbarLogger", "CSVLogger", "TensorBoard", "RemoteMonitor")


class Key:
    """recognition.py says what the names of the `parts` mean."""

    is_loop = False

    def __init__(self, job: Job) -> None:
        self._watcher = watcher_of(job)
        self._project = self._watcher.project
        self.parts: dict[str, str] = {"seed": str(global_seed())}
        # Whether Python code that the key does not cover runs during the fit.
        self.rests_on_code = False
        self.reads_files = False
        # Whether Python code gives the input, which may then come from anywhere.
        self.is_fed_by_python = False
        # The parts that could not be looked into.
        self.opaque: list[str] = []
        self.callers = checksum(list(_callers_values()))

    def add(self, part: str, *values: object) -> Digest:
        digest = Digest(*values, project=self._project)
        # 0.2.0 summed text and code in another way, so its part of this name must not be compared with such a one.
        name = f"{part}:text" if digest.has_text or digest.python or digest.has_projects_code else part
        self.parts[name], self.parts[f"{CHANCE}{part}:seeds"] = digest.fixed, digest.drawn
        self.reads_files |= digest.reads_files
        if not digest.is_complete:
            self.opaque.append(part)
        return digest

    def add_variables(self, part: str, variables: Sequence[Variable], *, by_chance: bool = False) -> None:
        shapes = [(tf.as_dtype(variable.dtype).name, tuple(variable.shape)) for variable in variables]
        # One at a time, as together they may not fit in memory.
        values = [(by_chance or is_drawn(each), Digest(np.asarray(each.numpy())).fixed) for each in variables]
        fixed, drawn = ([shapes, *(value for chance, value in values if chance is wanted)] for wanted in (False, True))
        suffix = ":set" if by_chance else ""
        self.parts[part + suffix], self.parts[CHANCE + part + suffix] = checksum(fixed), checksum(drawn)

    def add_values(self, owner: str, reach: Reach, *, prefix: str = VALUE, of_data: str = VALUE) -> None:
        """The plain values that some code holds or closes over."""
        found, outputs = collections.defaultdict(list), set()
        for place, value in reach.values().items():
            holder = reach.holders[place.path]
            if not (
                holder.is_keras or reach.holds(value) or (holder.is_from_library and place.name in UNCOMPARED_SETTINGS)
            ):
                digest = Digest(value, project=self._project) if not isinstance(value, Iterator) else Digest()
                # Of a library's live object, such as a search's trial, the numbers may tell which one it is.
                others = () if holder.is_from_library else digest.python
                numbers = [each for thing in others for each in _own_numbers(thing)]
                is_data = isinstance(value, (list, np.ndarray))
                name = f"{of_data if is_data else prefix}{owner}: {reach.label_of(place)}"
                found[name].append(value if type(value) is int else (digest.fixed, digest.drawn, numbers))
                if isinstance(value, (str, os.PathLike)) and self._watcher.is_own_place(os.fsdecode(value)):
                    outputs.add(name)
        for name, values in found.items():
            self.parts[name] = str(values[0]) if values[1:] == [] and type(values[0]) is int else checksum(values)
            self.parts[name] += OUTPUT if name in outputs and not values[1:] else ""


class FitKey(Key):
    """It grows in three stages: at the call, as training begins, and at the first step."""

    def __init__(self, job: Job, adapter: ModelAdapter, arguments: dict[str, Any]) -> None:
        super().__init__(job)
        self._adapter = adapter
        self._compared: set[int] = set()
        self.validates = arguments["validation_data"] is not None or bool(arguments["validation_split"])
        for name in sorted(arguments.keys() - {*UNCOMPARED_ARGUMENTS, *INPUT_ARGUMENTS, "validation_data"}):
            self.add(name, arguments[name])
        self.parts["steps_per_execution"] = str(adapter.steps_per_execution())
        self.input = self.add("input", *(arguments[name] for name in INPUT_ARGUMENTS))
        self.validation = self.add("validation_data", arguments["validation_data"])
        for part, digest in (("input", self.input), ("validation_data", self.validation)):
            self.is_fed_by_python |= bool(digest.python)
            self.add_values(part, python_of(digest.python), of_data=INPUT_VALUE)
        self.rests_on_code = self.is_fed_by_python
        rates = (np.asarray(tf.convert_to_tensor(each.learning_rate)) for each in adapter.inner_optimizers())
        self.parts["learning_rate"] = checksum([f"{float(rate):.4g}" for rate in rates])

    def add_start(self, callbacks: Iterable[object]) -> None:
        adapter, variables = self._adapter, state.variables_of(self._adapter)
        self._compared = set(map(id, variables))
        self.add_variables("weights", variables)
        self.add("optimizer", [(type(each), config_of(each)) for each in adapter.optimizers()])
        self.add("initializers", adapter.held_by_layers(adapter.keras.initializers.Initializer))
        for name, callback in by_name(callbacks).items():
            is_keras_own = adapter.is_built_in(type(callback))
            if not (is_keras_own and type(callback).__name__ in REPORTING_CALLBACKS):
                self.parts[f"{VALUE}{name}: {type(callback).__name__}"] = ""
                self.add_values(name, reach := python_of([callback]))
                self.rests_on_code |= not is_keras_own or _calls_other_code(reach)

    def add_step(self, trace: StepTrace, outside: Sequence[Variable]) -> None:
        """`outside` are the step's variables that the model lacks."""
        adapter, layers = self._adapter, self._adapter.layers()
        for part, graph in trace.graphs.items():
            if python := self.add(part, graph).python:
                self.rests_on_code = True
                self.add_values(part, python_of(python), prefix=CHANCE, of_data=CHANCE)
        # These run outside the step too.
        self.rests_on_code |= not trace.is_whole or any(ownership.is_projects(type(m)) for m in adapter.model.metrics)
        words = [list(map(str, each.get_vocabulary())) for each in layers if hasattr(each, "get_vocabulary")]
        kinds = ((type(each).__name__, getattr(getattr(each, "activation", None), "__name__", "")) for each in layers)
        self.parts["vocabulary"] = checksum(words)
        self.parts["layers"] = checksum([" ".join(filter(None, each)) for each in kinds])
        self.parts["shapes"] = checksum(state.shapes_of(state.in_version_1_order(adapter)))
        self.add_variables(
            "built_weights", [each for each in state.variables_of(adapter) if id(each) not in self._compared]
        )
        # A callback may have set them by now, but not in a run that resumes.
        self.add_variables("outside_variables", outside, by_chance=self.rests_on_code)

    def add_untraced_step(self) -> None:
        """For a step that runs eagerly, or under the script's strategy: the model's configuration."""
        model, layers = self._adapter.model, list(self._adapter.layers())
        numbers = {layer.name: number for number, layer in enumerate(layers)}
        compiled = [getattr(model, name, None) for name in ("loss", "loss_weights")]
        weights: dict[str, object] = getattr(model, "get_compile_config", dict)() or {}
        own = {name: each for name, each in vars(model).items() if isinstance(each, (int, float)) and name[0] != "_"}
        own.pop("stop_training", None)
        parts = [type(model), config_of(model, numbers), *layers[1:], *compiled, weights.get("loss_weights"), own]
        losses = self._adapter.held_by_layers(self._adapter.keras.losses.Loss)
        digests = self.add("model", *parts, losses), self.add("losses", compat.given_to_compile(model))
        if any(digest.has_projects_code for digest in digests):
            self.rests_on_code = True
            self.add_values("model", Reach({"0": Holder({"model": model})}, into_models=True))
        if not all(getattr(layer, "built", True) for layer in layers):
            self.parts[f"{CHANCE}built_weights:seeds"] = Digest(state.python_random_state()["python"]).fixed

    def add_first_batch(self, batch: Nest) -> None:
        """Python code may read anything at all, so what it has yielded counts as well."""
        self.parts[f"{CHANCE}first_batch:all"] = Digest(batch, project=self._project).fixed
        # Augmentation in threads need not repeat even with a seed, so only the targets have to.
        if global_seed() is not None and isinstance(batch, tuple) and batch[1:]:
            self.add("first_batch", batch[1])


class StepTrace(NamedTuple):
    # The training step's and, where the project's code may act otherwise in it, the validation step's.
    graphs: dict[str, Any]
    is_whole: bool

    @property
    def variables(self) -> list[Any]:
        return list(self.graphs["step"].variables)

    @property
    def draws_without_variables(self) -> bool:
        return Definition(self.graphs["step"]).draws_without_variables()


class _Traces:
    def __init__(self) -> None:
        # By the model's step function, which `compile` drops, just as Keras's own traces.
        self.kept: weakref.WeakKeyDictionary[object, dict[str, Any]] = weakref.WeakKeyDictionary()


def can_be_traced(adapter: ModelAdapter) -> bool:
    return not (adapter.model.run_eagerly or tf.config.functions_run_eagerly() or adapter.has_own_strategy())


def trace_of(job: Job, function: StepFunction, batch: Batch, spec: Nest, validates: bool) -> StepTrace:
    """On one device. This builds the model and its optimizer, as the first step would."""
    adapter, traces = function.adapter, job.state(_Traces).kept.setdefault(function, {})
    with adapter.keeping_seeds():
        if repr(spec) not in traces:
            # Keras's own function keeps this trace, and trains with it.
            own = None if traces else compat.untraced_step_of(function.plain)
            traced = own and own.get_concrete_function(tracing.shapes_for(batch))
            graph = traced.graph if traced else tracing.one_device_graph(adapter, Mode.TRAIN, batch)
            shapes = (tuple(getattr(each, "shape", None) or ()) for each in tf.nest.flatten(spec))
            if batch.spec is None and any(None in shape[1:] for shape in shapes):
                with contextlib.suppress(Exception):  # The length of the first batch's rows may be a matter of chance.
                    graph = tracing.one_device_graph(adapter, Mode.TRAIN, Batch(batch.data, spec))
            traces[repr(spec)] = graph
        graphs = {"step": traces[repr(spec)]}
        if validates and Digest(*map(type, adapter.layers()), *adapter.layers()).has_projects_code:
            try:
                graphs["validation_step"] = tracing.one_device_graph(adapter, Mode.TEST, Batch(batch.data, spec))
            except Exception:  # Validation may have batches of another kind.
                return StepTrace(graphs, is_whole=False)
    return StepTrace(graphs, is_whole=True)


def by_name(callbacks: Iterable[object]) -> dict[str, Any]:
    seen: collections.Counter[str] = collections.Counter()
    named = {}
    for callback in callbacks:
        named[f"{type(callback).__name__} {seen[type(callback).__name__]}"] = callback
        seen[type(callback).__name__] += 1
    return named


def python_of(things: Iterable[object]) -> Reach:
    """With the variables of each generator, which Reach cannot put back and so does not hold."""
    things = list(things)
    frames = (each.gi_frame for each in things if isinstance(each, types.GeneratorType) and each.gi_frame)
    roots = {str(at): Holder(dict(frame.f_locals)) for at, frame in enumerate(frames)}
    return Reach({"code": Holder({"code": things}, names=["code"]), **roots})


def _calls_other_code(reach: Reach) -> bool:
    functions = (each for each in reach.things.values() if callable(each) and not is_variable(each))
    modules = (getattr(each, "__module__", None) or "" for each in functions)
    return any(
        not module.startswith(("keras", "tf_keras", "numpy", "tensorflow", "builtins")) for module in modules if module
    )


def _own_numbers(thing: object) -> list[object]:
    if isinstance(thing, (types.FunctionType, types.ModuleType)) or hasattr(thing, "on_epoch_end"):
        return []
    return [pair for pair in attributes_of(thing).items() if type(pair[1]) is int]


def _callers_values() -> Iterator[tuple[str, object]]:
    """They tell apart the turns of a loop around the fit. At a module's top, a float is more often a result."""
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if ownership.author_of_frame(frame) is ownership.Author.PROJECT:
            kinds = (int,) if frame.f_locals is frame.f_globals else SCALARS
            yield from (pair for pair in list(frame.f_locals.items()) if isinstance(pair[1], kinds))
        frame = frame.f_back
