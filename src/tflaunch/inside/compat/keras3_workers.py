"""Keras 3's `fit` under a multi-worker strategy that the script itself entered, where it fails in two places."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tflaunch.inside.compat.protocols import Model, Nest
from tflaunch.inside.compat.target import Target
from tflaunch.inside.compat.tensorflow import is_multi_worker

_TRAINER = "keras.src.backend.tensorflow.trainer"
BUILD_FOR_STRATEGY = Target("keras:Model._maybe_symbolic_build", parameters="self iterator data_batch")
REDUCE_LOGS = Target(f"{_TRAINER}:reduce_per_replica", parameters="values strategy reduction")
DATASET = Target(f"{_TRAINER}:TFEpochIterator._distributed_dataset", on_instances=True)
REPLICA_SPECS = Target("tensorflow.python.distribute.values:PerReplicaSpec._value_specs")


def build_from_shapes(_: object, build: Callable[..., None], model: Model, iterator: Any, batch: Nest) -> None:
    """Keras averages a real batch over the workers to learn its shapes, which crashes, and uses the batch up."""
    if iterator is None or not is_multi_worker(model.distribute_strategy):
        build(model, iterator, batch)
        return
    shapes = tf.nest.map_structure(
        lambda spec: getattr(spec, "_value_specs", [spec])[0], iterator._distributed_dataset.element_spec
    )
    build(model, data_batch=tf.nest.map_structure(lambda spec: spec if hasattr(spec, "dtype") else None, shapes))


def reduce_logs(_: object, reduce: Callable[..., Nest], values: Nest, strategy: Any, reduction: str) -> Nest:
    """Keras reduces its scalar logs along an axis that they do not have."""
    if reduction != "auto" or not is_multi_worker(strategy):
        return reduce(values, strategy, reduction)
    return tf.nest.map_structure(lambda value: strategy.reduce("MEAN", value, axis=None), values)
