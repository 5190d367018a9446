"""Giving a model's loss and metrics what they would have on one device.

A loss that goes row by row needs only a replica's piece. Any other gets the whole batch's outputs and targets.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tflaunch.inside.compat import graphs
from tflaunch.inside.compat.model import Computation, Mode, ModelAdapter
from tflaunch.inside.compat.protocols import Nest
from tflaunch.inside.job import Job
from tflaunch.inside.replicas import collectives, safety
from tflaunch.inside.replicas.group import Task
from tflaunch.inside.replicas.tracing import Pass, current_pass

MEANS = ("sum_over_batch_size", "mean", "auto")
ARGUMENTS = ("x", "y", "y_pred", "sample_weight")
# Keras's functions that mix rows. A check on a few rows can miss that, as Dice is constant where all targets are zero.
ACROSS_ROWS = {"dice", "tversky", "circle", "pearson_correlation", "concordance_correlation"}
ACTIVATIONS = {"Softmax": lambda z: tf.raw_ops.Softmax(logits=z), "Sigmoid": lambda z: tf.raw_ops.Sigmoid(x=z)}


def ways(adapter: ModelAdapter, mode: Mode) -> list[bool]:
    """Whether to give the loss and metrics all rows at once: the ways for a check to try, the likelier first."""
    losses = adapter.compiled_losses()
    parts = (*losses, *adapter.compiled_metrics())
    is_one_mean = len(losses) <= 1 and all(getattr(loss.owner, "reduction", None) in MEANS for loss in losses)
    if mixes_rows(adapter) or not is_one_mean:  # Keras's own losses that need all rows may not show it on a few.
        return [True, False] if adapter.overrides(f"{mode.value}_step", "compute_loss", "compute_metrics") else [True]
    is_known = all(safety.is_keras_own(adapter, each) for each in parts)
    return [False, True] if is_known and not adapter.overrides("compute_loss", "compute_metrics") else [True, False]


def mixes_rows(adapter: ModelAdapter) -> bool:
    """Whether one of Keras's own losses or metrics does. Of any other, only a check can tell."""
    parts = (*adapter.compiled_losses(), *adapter.compiled_metrics())
    return any(safety.is_keras_own(adapter, each) and not _row_by_row(each) for each in parts)


def _row_by_row(computation: Computation) -> bool:
    _, function, options = computation
    if options.get("ignore_class") is not None or options.get("axis", -1) == 0:
        return False
    return function is None or getattr(function, "__name__", None) not in (None, *ACROSS_ROWS)


def replacements(task: Task) -> list[tuple[object, str, Callable[..., Nest]]]:
    """The model's `compute_loss` and `compute_metrics` for a replica. A script may use these names in its own way."""
    adapter, found = task.adapter, []
    for name in ("compute_loss", "compute_metrics"):
        method = getattr(adapter.model, name)
        is_as_in_keras = tuple(inspect.signature(method).parameters)[:3] == ARGUMENTS[:3]
        if is_as_in_keras or not adapter.overrides(f"{task.mode.value}_step"):
            call = functools.partial(_compute, task.job, method, name == "compute_loss", adapter.overrides(name))
            found.append((adapter.model, name, call))
    return found  # type: ignore[return-value]


def compiled(
    is_loss: bool, job: Job, call: Callable[..., Nest], owner: object, y: Nest, y_pred: Nest, weights: Nest
) -> Nest:
    """Keras 2's `compiled_loss` and `compiled_metrics`, which a model's own step calls directly."""

    def undistributed(_: object, *given: Nest) -> Nest:
        with graphs.without_strategy() if current_pass(job) else contextlib.nullcontext():
            return call(owner, *given)

    return _compute(job, undistributed, is_loss, False, None, y, y_pred, weights)


def _compute(job: Job, method: Callable[..., Nest], is_loss: bool, reads_x: bool, *args: Nest, **options: Nest) -> Nest:
    current = current_pass(job)
    if not (current and current.piece and current.is_in_own_graph()) or current.is_within("loss"):
        return method(*args, **options)
    if current.notes:
        current.notes.computes_loss = True
    given = dict(zip(ARGUMENTS, args), **options)
    adapter, outputs = current.task.adapter, tf.nest.flatten(given.get("y_pred"))
    masks = [mask for output in outputs if (mask := adapter.mask_of(output)) is not None]
    can_weigh = adapter.averages_masked_losses and len(outputs) == 1 and not reads_x
    if current.gathers or (masks and not can_weigh):
        names = [name for name in ARGUMENTS if name in given and (reads_x or name != "x")]
        given.update({name: _whole(current, given[name], is_loss and name == "y_pred") for name in names})
    elif masks and is_loss:
        given["sample_weight"] = _weighed_by_mask(current, masks[0], given.get("sample_weight"))
    leading = [given.pop(name) for name in ARGUMENTS[: len(args)]]
    with current.within("loss"):
        return method(*leading, *args[len(ARGUMENTS) :], **given)


def apply_mask(job: Job, apply: Callable[..., Nest], weights: Nest, mask: Nest, dtype: object, reduction: str) -> Nest:
    """For a Keras 3 loss that a step calls by itself. `ignore_class` makes a mask too."""
    weights, current = apply(weights, mask, dtype, reduction), current_pass(job)
    if not (current and current.piece and current.is_in_own_graph()) or current.is_within("loss"):
        return weights
    if mask is None or reduction not in MEANS:
        return weights
    return tf.cast(_weighed_by_mask(current, mask, weights), weights.dtype)


def _weighed_by_mask(current: Pass, mask: Any, sample_weight: Nest) -> Nest:
    """A masked loss is a mean over the positions that count, which the pieces have in different numbers."""
    assert current.piece
    current.needs_whole_batch("a masked loss")
    counted = tf.reduce_sum(tf.cast(mask, tf.float32))
    factor = tf.math.divide_no_nan(counted, collectives.total(current.task.group, counted)) / current.piece.share

    def weighed(each: Any) -> Any:
        if each is None:
            return factor
        each = each if each.dtype == tf.float64 else tf.cast(each, tf.float32)
        return each * tf.cast(factor, each.dtype)

    return tf.nest.map_structure(weighed, sample_weight)


def _whole(current: Pass, structure: Nest, with_gradient: bool) -> Nest:
    """The whole batch's rows. A gradient flows through this replica's rows only.

    That gradient is divided by its share, as the loss will be multiplied by it.
    """
    current.needs_whole_batch("a masked loss")
    piece = current.piece
    assert piece

    def spliced(own: Any) -> Nest:
        if not tf.is_tensor(own):
            if own is not None and not isinstance(own, (int, float, str)):
                raise ValueError(f"its loss needs the whole batch, and the replicas cannot join a {type(own).__name__}")
            return own
        if id(own) not in current.gathered:
            current.gathered[id(own)] = own, collectives.gather(current.task.group, own)
        whole = current.gathered[id(own)][1]
        if with_gradient and own.dtype.is_floating:
            wide = tf.cast(own, tf.float64 if own.dtype == tf.float64 else tf.float32)
            constant = tf.stop_gradient(wide)
            own = tf.cast(constant + (wide - constant) / tf.cast(piece.share, wide.dtype), own.dtype)
            whole = tf.concat([whole[: piece.start], own, whole[piece.start + piece.rows :]], 0)
        # Keras weighs each output's logged loss by the number of rows, where the trace knows that.
        if isinstance(whole, tf.Tensor) and isinstance(piece.rows, int) and own.shape[:1] == [piece.rows]:
            whole.set_shape([piece.all_rows, *own.shape[1:]])
        return whole

    def joined(output: Nest) -> Nest:
        """With the mask and the logits that Keras hangs on an output."""
        adapter = current.task.adapter
        logits = adapter.logits_of(output)
        # Keras's cross-entropies also find the logits behind such an operation, and clip the outputs if they find none.
        activation = logits is None and isinstance(output, tf.Tensor) and ACTIVATIONS.get(output.op.type)
        whole = activation(spliced(output.op.inputs[0])) if activation else spliced(output)
        adapter.annotate(whole, spliced(adapter.mask_of(output)), spliced(logits))
        return whole

    return tf.nest.map_structure(joined, structure)
