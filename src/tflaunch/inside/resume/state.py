"""The variables and random states that the next step depends on."""

from __future__ import annotations

import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tflaunch.inside.compat import checkpoints
from tflaunch.inside.compat import tensorflow as compat
from tflaunch.inside.compat.model import ModelAdapter
from tflaunch.inside.compat.protocols import Variable
from tflaunch.inside.job import Job
from tflaunch.inside.runtime.seeds import SharedSeed


def variables_of(adapter: ModelAdapter) -> list[Variable]:
    """Those of the model and its optimizers, but not of its metrics."""
    settings = [value for each in adapter.inner_optimizers() for value in checkpoints.optimizer_settings(each)]
    held = [
        *adapter.held_by_layers(tf.Variable),
        *(generator.state for generator in adapter.held_by_layers(tf.random.Generator)),
        *checkpoints.keras2_generators(adapter.layers()),
        *(value for value in settings if isinstance(value, tf.Variable)),
    ]
    if checkpoints.is_keras2(adapter.keras):
        of_optimizers = (variable for each in adapter.optimizers() for variable in adapter.variables_of(each))
        trained = [*checkpoints.keras2_weights(adapter.layers()), *of_optimizers]
    else:
        trained = adapter.training_variables()
    return without(adapter, [*trained, *held], metrics_of(adapter))


def in_version_1_order(adapter: ModelAdapter) -> list[Variable]:
    """As version 1 of the format has them."""
    return (
        [*adapter.training_variables(), *adapter.held_by_layers(tf.Variable)] if hasattr(adapter.keras, "ops") else []
    )


def metrics_of(adapter: ModelAdapter) -> list[Variable]:
    return [variable for metric in adapter.model.metrics for variable in metric.variables]


def without(adapter: ModelAdapter, variables: Iterable[Variable], others: Iterable[Variable]) -> list[Variable]:
    return by_first_owner(adapter, {"": variables}, others).get("", [])


def by_first_owner(
    adapter: ModelAdapter | None, owners: Mapping[str, Iterable[Variable]], others: Iterable[Variable] = ()
) -> dict[str, list[Variable]]:
    """Each variable once, unless it is among `others`. A Keras variable is the same as its storage."""

    def key(variable: Any) -> int:
        storage: Any = adapter and adapter.storage(variable)
        return id(variable if storage is None else getattr(storage, "values", [storage])[0])

    seen = set(map(key, others))
    kept: dict[str, list[Variable]] = {}
    for path, variables in owners.items():
        for variable in variables:
            if key(variable) not in seen:
                seen.add(key(variable))
                kept.setdefault(path, []).append(variable)
    return kept


def shapes_of(variables: Sequence[Variable]) -> list[str]:
    return [f"{tf.as_dtype(each.dtype).name}{list(each.shape)}" for each in variables]


def python_random_state() -> dict[str, object]:
    """The generators that input may draw from."""
    version, words, gaussian = random.getstate()
    return {"python": (version, np.array(words, "uint32"), gaussian), "numpy": np.random.get_state(legacy=False)}


def restore_python_random_state(saved: dict[str, Any]) -> None:
    version, words, gaussian = saved["python"]
    random.setstate((version, tuple(map(int, words)), gaussian))
    np.random.set_state(saved["numpy"])


def random_state(job: Job, adapter: ModelAdapter | None) -> dict[str, object]:
    operation_seeds = compat.operation_seeds()
    keras_seeds = adapter.global_seed_state(create=False) if adapter else None
    layer_seeds = checkpoints.keras2_seeds(adapter.keras) if adapter else None
    return {
        **python_random_state(),
        "unseeded_generators": job.state(SharedSeed).unseeded_generators,
        "tensorflow": operation_seeds and operation_seeds.getstate(),
        "keras": None if keras_seeds is None else keras_seeds.numpy(),
        "keras2": layer_seeds and layer_seeds.getstate(),
    }


def restore_random_state(job: Job, adapter: ModelAdapter | None, saved: dict[str, Any], *, of_input_too: bool) -> None:
    if adapter and saved["keras"] is not None and (keras_seeds := adapter.global_seed_state(create=True)) is not None:
        keras_seeds.assign(saved["keras"])
    if adapter and saved.get("keras2") and (layer_seeds := checkpoints.keras2_seeds(adapter.keras)):
        layer_seeds.setstate(saved["keras2"])
    if saved["tensorflow"] is not None and (operation_seeds := compat.operation_seeds()):
        operation_seeds.setstate(saved["tensorflow"])
    if of_input_too:
        restore_python_random_state(saved)
        job.state(SharedSeed).unseeded_generators = saved.get("unseeded_generators", 0)
