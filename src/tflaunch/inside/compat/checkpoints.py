"""The private names of TensorFlow and Keras that only checkpoints rely on."""

from __future__ import annotations

import contextlib
import random
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tflaunch.inside.compat.datasets import name_of
from tflaunch.inside.compat.protocols import Nest
from tflaunch.inside.compat.target import Target
from tflaunch.releases import release_of

# The settings of Keras's callbacks that change no result.
UNCOMPARED_SETTINGS = ("verbose", "filepath", "_write_filepath", "_chief_worker_only", "_options")
# Keras's `compile` and `trainable` set these.
KERAS_SETTINGS = ("_trainable", "optimizer", "loss")
SET_BY_KERAS = ("stop_training", "stop_evaluating", "stop_predicting", "built", "name", "params", "model", "_model")
PYTHON_FUNCTIONS = Target("tensorflow.python.ops.script_ops:_py_funcs._funcs")
NEW_ITERATOR = Target("tensorflow.python.data.ops.iterator_ops:OwnedIterator.__init__", parameters="self dataset")
_FAIL_ON_OUTSIDE_STATE = 2
_DEEPEST_WRAPPER = 3
# These say how fast a dataset is read, or hold TensorFlow's own bookkeeping.
_UNCOMPARED = (
    "_variant",
    "_graph_attr",
    "_options",
    "_metadata",
    "_name",
    "_self_",
    "_num_parallel",
    "_deterministic",
    "_tflaunch",
)
_PASS_THROUGH = ("PrefetchDataset", "OptionsDataset")
_SELECTING = ("TakeDataset", "SkipDataset", "ShardDataset")
SEED_ATTRIBUTES = ("_seed", "_seed2")


def python_function(token: str) -> object:
    """What a PyFunc operation calls."""
    function = PYTHON_FUNCTIONS.get()[token]
    return getattr(function, "_func", function)


def selects_rows(dataset: object) -> bool:
    """Whether a shuffle before this dataset decides which rows there are, and not only their order."""
    return name_of(dataset) in _SELECTING


def parts_of(thing: Any) -> dict[str, object] | None:
    """What decides the elements of one of tf.data's own objects. None if that cannot be known."""
    kind = name_of(thing)
    if kind == "StructuredFunctionWrapper":
        return {"function": thing.function}
    if kind == "GeneratorState":
        return {"generator": thing._generator}
    if kind == "DistributedDataset" and getattr(thing, "_original_dataset", None) is not None:
        return {"dataset": thing._original_dataset}
    if kind in (*_PASS_THROUGH, "CacheDataset"):
        return {"input": thing._input_dataset}
    if kind == "VariantDataset" or not isinstance(thing, sys.modules["tensorflow"].data.Dataset):
        return None
    return {name: value for name, value in vars(thing).items() if not name.startswith(_UNCOMPARED)}


def serialize_iterator(iterator: Any) -> bytes | None:
    """None for any but a tf.data iterator with all of its state inside TensorFlow."""
    tf = sys.modules["tensorflow"]
    if (resource := _resource_of(iterator)) is not None:
        with contextlib.suppress(tf.errors.OpError):
            state = tf.raw_ops.SerializeIterator(resource_handle=resource, external_state_policy=_FAIL_ON_OUTSIDE_STATE)
            return bytes(tf.io.serialize_tensor(state).numpy())
    return None


def restore_iterator(iterator: Any, serialized: bytes) -> None:
    tf = sys.modules["tensorflow"]
    state = tf.io.parse_tensor(serialized, tf.variant)
    tf.raw_ops.DeserializeIterator(resource_handle=_resource_of(iterator), serialized=state)


def _resource_of(iterator: Any) -> object:
    return getattr(getattr(iterator, "_iterator", iterator), "_iterator_resource", None)


def scope_of(variable: Any) -> contextlib.AbstractContextManager[object]:
    """That of the strategy under which this variable was made, if any."""
    strategy = getattr(getattr(variable, "_value", variable), "_distribute_strategy", None)
    return strategy.scope() if strategy else contextlib.nullcontext()


def passes_through(dataset: object) -> bool:
    return name_of(dataset) in _PASS_THROUGH


def is_keras2(keras: Any) -> bool:
    return release_of(keras.__version__) < (3,)


def keras2_weights(layers: Iterable[Any]) -> list[Any]:
    """`model.weights` fails before the model is built, lists vocabularies too, and changes order if layers freeze."""
    weights = (each for layer in layers for each in (*layer._trainable_weights, *layer._non_trainable_weights))
    return [weight for weight in weights if isinstance(weight, sys.modules["tensorflow"].Variable)]


def finish_callbacks(callback_list: Any) -> None:
    """Keras 3 may run the batch's callbacks in other threads."""
    if flush := getattr(callback_list, "_flush_futures", None):
        flush()


def keras2_seeds(keras: Any) -> random.Random | None:
    """The generator from which a seeded Keras 2 draws the seeds of new layers."""
    backend = sys.modules.get(keras.Model.__module__.partition(".engine")[0] + ".backend")
    generator: random.Random | None = getattr(getattr(backend, "_SEED_GENERATOR", None), "generator", None)
    return generator


def keras2_generators(layers: Iterable[object]) -> list[Any]:
    """The states of Keras 2's random layers, where they keep them in variables."""
    generators = (getattr(getattr(layer, "_random_generator", None), "_generator", None) for layer in layers)
    return [generator.state for generator in generators if generator is not None]


def optimizer_settings(optimizer: Any) -> list[Any]:
    """Where an optimizer keeps its learning rate and the like. Keras 2 lists none of them among its variables."""
    getattr(optimizer, "learning_rate", None)  # Its older optimizers make those variables on first use.
    return [*vars(optimizer).values(), *vars(optimizer).get("_hyper", {}).values()]


def build_under_own_strategy(step_function: Any, iterator: Nest) -> None:
    """Keras 3 has built the model by its first step. Keras 2 does so as it traces that step."""
    if hasattr(step_function, "get_concrete_function"):
        step_function.get_concrete_function(iterator)


def trained_by(optimizer: Any, weights: Sequence[Any]) -> list[int | None]:
    """The places in `weights` of the variables that an optimizer was built for, where it notes them."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    keys = getattr(inner, "_trainable_variables_indices", None) or getattr(inner, "_index_dict", None) or {}
    places = {inner._var_key(weight): place for place, weight in enumerate(weights)} if keys else {}
    return [places.get(key) for key in sorted(keys, key=keys.__getitem__)]


def layers_of(thing: Any) -> list[Any]:
    """A layer and all that are inside it. Nothing for another kind of object."""
    return list(thing._flatten_layers()) if hasattr(type(thing), "_flatten_layers") else []


def given_to_compile(model: object) -> list[object]:
    """The losses and metrics, with their weights."""
    names = ("_compile_loss", "_compile_metrics", "compiled_loss", "compiled_metrics")
    holders = [vars(model)[name] for name in names if vars(model).get(name) is not None]
    return [value for each in holders for name, value in vars(each).items() if name.startswith("_user_")]


def function_options(thing: object) -> dict[str, object]:
    """What a loss or metric passes to its function. `get_config` may omit these, as Keras 3.5 does Huber's delta."""
    return dict(getattr(thing, "_fn_kwargs", {}))


def untraced_step_of(function: Any, depth: int = 0) -> Any:
    """The `tf.function` of one batch inside Keras 3's training function, if that has no trace yet."""
    if hasattr(type(function), "python_function"):
        if function.python_function.__name__ == "one_step_on_data":
            return None if function.experimental_get_tracing_count() else function
        function = function.python_function
    cells = getattr(function, "__closure__", None) if depth <= _DEEPEST_WRAPPER else None
    inner = (cell.cell_contents for cell in cells or () if cell != types.CellType())
    functions = (
        each for each in inner if isinstance(each, types.FunctionType) or hasattr(type(each), "python_function")
    )
    return next(filter(None, (untraced_step_of(each, depth + 1) for each in functions)), None)


def graphs_traced_by(thing: Any, depth: int = 0) -> Iterator[object]:
    """Those of a `tf.function`, or of a model's training step, which Keras 3 wraps in Python functions."""
    if hasattr(type(thing), "_list_all_concrete_functions"):
        if thing.experimental_get_tracing_count():
            yield from (function.graph for function in thing._list_all_concrete_functions())
    elif hasattr(type(thing), "train_step") and not depth:
        function = vars(thing).get("train_function")
        yield from graphs_traced_by(getattr(function, "plain", function), 1)
    elif isinstance(thing, types.FunctionType) and depth <= _DEEPEST_WRAPPER:
        for cell in (cell for cell in thing.__closure__ or () if cell != types.CellType()):
            yield from graphs_traced_by(cell.cell_contents, depth + 1)
