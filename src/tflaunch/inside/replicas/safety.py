"""What keeps a step on one device whatever a check would show, and what a check leaves out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf

from tflaunch.inside.compat.model import Computation, Mode, ModelAdapter
from tflaunch.inside.compat.protocols import Graph, Layer
from tflaunch.inside.replicas.group import Task
from tflaunch.inside.replicas.mirrors import device_of

WRITE_A_LOOP = "write the loop with tflaunch.strategy()"


class Obstacle(NamedTuple):
    """Why a step stays on one device."""

    cause: str
    fix: str = WRITE_A_LOOP


def before_tracing(adapter: ModelAdapter, mode: Mode) -> Iterator[Obstacle]:
    if adapter.model.run_eagerly or tf.config.functions_run_eagerly():
        yield Obstacle("the model runs eagerly", "compile it without run_eagerly")
    if adapter.overrides(f"make_{mode.value}_function"):
        yield Obstacle(f"the model has its own make_{mode.value}_function")
    if adapter.drops_last_steps() and mode is not Mode.PREDICT:
        cause = "it has steps_per_execution, and Keras before 3.7 may drop the last steps of an epoch"
        yield Obstacle(cause, "upgrade Keras")
    for layer in reversed(adapter.layers()):  # In Keras 2, a model is stateful if one of its layers is.
        if getattr(layer, "stateful", False):
            yield Obstacle(f"the layer {layer.name} keeps a state for each row of the batch", "drop stateful=True")


def placement(task: Task, graph: Graph) -> Obstacle | None:
    """What the trace of one device's step shows of tf.device."""
    homes = {device_of(task.adapter.storage(weight).device) for weight in task.adapter.model.trainable_weights}
    if homes - {device_of(task.group.devices[0])} or any(device_of(op.device)[1] for op in graph.get_operations()):
        return Obstacle("the script places the model with tf.device", "remove that, or set `strategy: none`")
    return None


def has_own_step_or_loss(adapter: ModelAdapter, mode: Mode) -> bool:
    """Whether the script's code decides how the rows add up to a loss."""
    adds_loss = any(
        losses and layer.activity_regularizer is None for layer, losses in zip(adapter.layers(), adapter.added_losses())
    )
    return adds_loss or adapter.overrides(f"{mode.value}_step", "compute_loss", "compute_metrics")


def is_keras_own(adapter: ModelAdapter, *computations: Computation) -> bool:
    return all(adapter.is_built_in(part) for each in computations for part in each[:2] if part is not None)


def has_own_update(adapter: ModelAdapter) -> bool:
    """Whether the script's code is in the update, or runs after it."""
    is_built_in = all(map(adapter.is_built_in, adapter.inner_optimizers()))
    is_built_in = is_built_in and is_keras_own(adapter, *adapter.compiled_metrics())
    return not is_built_in or adapter.overrides("train_step", "compute_metrics")


def has_own_code(adapter: ModelAdapter, mode: Mode) -> bool:
    """Whether any of the step is the script's. What such code does with rows may depend on the data, or change."""
    is_built_in = all(map(adapter.is_built_in, (*adapter.layers(), *adapter.inner_optimizers())))
    is_built_in = is_built_in and is_keras_own(adapter, *adapter.compiled_losses(), *adapter.compiled_metrics())
    has_lambda = any(isinstance(layer, adapter.keras.layers.Lambda) for layer in adapter.layers())
    return has_lambda or has_own_step_or_loss(adapter, mode) or not is_built_in


def noisy_layers(adapter: ModelAdapter) -> list[str]:
    """The kinds of layer that draw random numbers."""
    return sorted({type(layer).__name__ for layer in adapter.layers() if _is_noisy(adapter, layer)})


def _is_noisy(adapter: ModelAdapter, layer: Layer) -> bool:
    # Recurrent cells hold a seed even when they drop nothing.
    rates = [getattr(layer, name) for name in ("rate", "dropout", "recurrent_dropout") if hasattr(layer, name)]
    return adapter.draws_random_numbers(layer) and (any(rates) or not rates)
