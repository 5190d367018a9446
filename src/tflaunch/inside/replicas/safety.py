"""Whether a model's step gives the same result on several replicas, and what it needs for that."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf

from tflaunch.inside.compat.model import Computation, ModelAdapter
from tflaunch.inside.compat.protocols import Graph, Layer

WRITE_A_LOOP = "write the loop with tflaunch.strategy()"
# Keras's functions whose value for one row depends on the batch's other rows.
ACROSS_ROWS = {"dice", "tversky", "circle", "pearson_correlation", "concordance_correlation"}


class Obstacle(NamedTuple):
    """Why a step stays on one device. One that is only a `doubt` does not count if the spec names its strategy."""

    cause: str
    fix: str = WRITE_A_LOOP
    doubt: bool = False


def _doubt(cause: str) -> Obstacle:
    return Obstacle(
        cause, "set `strategy: mirrored` (`multi_worker` with workers), if each loss is a mean over rows", True
    )


def before_tracing(adapter: ModelAdapter) -> Iterator[Obstacle]:
    if adapter.model.run_eagerly or tf.config.functions_run_eagerly():
        yield Obstacle("the model runs eagerly", "compile it without run_eagerly")
    if adapter.overrides("make_train_function"):
        yield Obstacle("the model has its own make_train_function")
    for method in ("train_step", "compute_loss", "compute_metrics"):
        if adapter.overrides(method):
            yield _doubt(f"the model has its own {method}")
    for layer in adapter.layers():
        if getattr(layer, "stateful", False):
            yield Obstacle(f"the layer {layer.name} keeps a state for each row of the batch", "drop stateful=True")


def after_tracing(adapter: ModelAdapter, graph: Graph, written: set[int], first_device: str) -> Iterator[Obstacle]:
    """What the trace of one plain step shows. The model's variables must not be mirrored yet."""
    model, layers, storage = adapter.model, adapter.layers(), adapter.storage
    homes = {_device(storage(weight).device) for weight in model.trainable_weights}
    if homes - {_device(first_device)} or any(_device(op.device)[1] for op in graph.get_operations()):
        yield Obstacle("the script places the model with tf.device", "remove that, or set `strategy: none`")
    yield from (Obstacle(cause, "upgrade Keras") for cause in adapter.known_differences())
    for layer in layers:
        if adapter.adds_loss(layer) and layer.activity_regularizer is None:
            yield _doubt(f"the layer {layer.name} adds a loss that may be a mean or a sum")

    known = {id(storage(variable)) for variable in [*adapter.training_variables(), *model.metrics_variables]}
    for variable in graph.variables:
        if id(variable) in written - known:
            cause = f"each step changes {variable.name}, which is not a weight of the model"
            yield Obstacle(cause) if adapter.overrides("train_step") else _doubt(cause)
    known_state = (adapter.keras.layers.BatchNormalization, adapter.keras.layers.SpectralNormalization)
    understood = {id(each) for layer in layers if isinstance(layer, known_state) for each in layer.variables}
    for weight in model.non_trainable_weights:
        if id(storage(weight)) in written and id(weight) not in understood and not adapter.declares_aggregation(weight):
            yield _doubt(f"each step changes {weight.path}, which declares no aggregation")
    for metric in model.metrics:
        if not adapter.is_built_in(metric):
            yield _doubt(f"the model keeps the metric {metric.name}, which may not be a sum")


def _device(name: str) -> tuple[str | None, int | None]:
    spec = tf.DeviceSpec.from_string(name)
    return spec.device_type, spec.device_index


def needs_whole_batch(adapter: ModelAdapter) -> bool:
    """Whether the loss and metrics must see all rows at once, as they do unless they are known to go row by row."""
    if adapter.overrides("compute_loss", "compute_metrics"):
        return True
    losses = adapter.compiled_losses()
    return (
        len(losses) > 1
        or any(getattr(loss.owner, "reduction", None) not in ("sum_over_batch_size", "mean") for loss in losses)
        or not all(_row_by_row(adapter, each) for each in (*losses, *adapter.compiled_metrics()))
    )


def _row_by_row(adapter: ModelAdapter, computation: Computation) -> bool:
    owner, function, options = computation
    if not adapter.is_built_in(owner) or options.get("ignore_class") is not None or options.get("axis", -1) == 0:
        return False
    name = getattr(function, "__name__", None)
    return function is None or (adapter.is_built_in(function) and name is not None and name not in ACROSS_ROWS)


def updates_as_keras_does(adapter: ModelAdapter) -> bool:
    """Whether the same gradients are known to give the same weights on every replica."""
    return not adapter.overrides("train_step") and all(map(adapter.is_built_in, adapter.inner_optimizers()))


def per_replica_layers(adapter: ModelAdapter) -> list[str]:
    """The kinds of layer whose numbers differ from one device's."""
    return sorted({type(layer).__name__ for layer in adapter.layers() if _acts_per_replica(adapter, layer)})


def metrics_fed_by_layers(adapter: ModelAdapter) -> list[str]:
    """The metrics that a layer's `call` updates, once for each piece. What they log may depend on the pieces."""
    if adapter.overrides("train_step", "compute_loss", "compute_metrics"):
        return []
    # A model within the model lists the metrics of its own `compile` too, which this fit leaves alone.
    layers = (layer for layer in adapter.layers() if not isinstance(layer, adapter.keras.Model))
    return sorted({metric.name for layer in layers for metric in layer.metrics})


def _acts_per_replica(adapter: ModelAdapter, layer: Layer) -> bool:
    if isinstance(layer, adapter.keras.layers.BatchNormalization):
        return bool(layer.trainable and not layer.synchronized)
    # Recurrent cells hold a seed even when they drop nothing.
    rates = [getattr(layer, name) for name in ("rate", "dropout", "recurrent_dropout") if hasattr(layer, name)]
    return adapter.draws_random_numbers(layer) and (any(rates) or not rates)
