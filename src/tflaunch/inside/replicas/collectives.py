"""What replicas exchange within a step. Every function here is called by all of them, in a replica's context."""

from __future__ import annotations

import math

import tensorflow as tf

from tflaunch.inside.compat.model import ModelAdapter
from tflaunch.inside.compat.protocols import Nest, Tensor, Variable
from tflaunch.inside.replicas.batches import Piece

GATHERABLE = (tf.float32, tf.float64, tf.int64)
ACTIVATIONS = {"Softmax": lambda z: tf.raw_ops.Softmax(logits=z), "Sigmoid": lambda z: tf.raw_ops.Sigmoid(x=z)}


def total(values: list[Nest]) -> list[Nest]:
    """Each value summed over the replicas. A None stays None."""
    present = [value for value in values if value is not None]
    sums = iter(tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, present) if present else [])
    return [None if value is None else next(sums) for value in values]


def total_gradients(gradients: list[Nest]) -> list[Nest]:
    """As `total`. A float16 gradient that overflows for the whole batch is infinite, so that its step is skipped."""
    return [
        tf.where(tf.abs(summed) > tf.float16.max, tf.constant(math.inf, summed.dtype), summed)
        if _is_cast_from_float16(own)
        else summed
        for own, summed in zip(gradients, total(gradients))
    ]


def _is_cast_from_float16(gradient: Nest) -> bool:
    if not isinstance(gradient, tf.Tensor):
        return False
    kind, inputs = gradient.op.type, gradient.op.inputs
    if kind in ("AddN", "AddV2", "Identity"):  # A regularizer's gradient has been added.
        return any(map(_is_cast_from_float16, inputs))
    return bool(kind == "Cast" and inputs[0].dtype == tf.float16)


def scaled(gradient: Nest, factor: Tensor | float) -> Nest:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(scaled(gradient.values, factor), gradient.indices, gradient.dense_shape)
    return None if gradient is None else gradient * tf.cast(factor, gradient.dtype)


def merge_changes(changes: list[tuple[Variable, Tensor, Tensor | float]]) -> None:
    """Give each (variable, old value, weight) its old value plus the weighted sum of the replicas' changes to it."""
    if not changes:
        return
    exact = any(old.dtype in (tf.float64, tf.int64) for _, old, _ in changes)
    dtype = tf.float64 if exact else tf.float32
    # Joined into one vector, as each exchange costs a round trip however small it is.
    deltas = [
        tf.reshape(tf.cast(variable.value, dtype) - tf.cast(old, dtype), [-1]) * tf.cast(weight, dtype)
        for variable, old, weight in changes
    ]
    sums = tf.split(total([tf.concat(deltas, 0)])[0], [old.shape.num_elements() for _, old, _ in changes])
    for (variable, old, _), change in zip(changes, sums):
        value = tf.cast(old, dtype) + tf.reshape(change, old.shape)
        variable.assign(tf.cast(value if old.dtype.is_floating else tf.round(value), old.dtype))


def gather(structure: Nest) -> Nest:
    """Every replica's rows, joined in order. No gradient flows through it."""

    def joined(part: Nest) -> Nest:
        if part is None:
            return None
        carrier = part.dtype if part.dtype in GATHERABLE else tf.int64 if part.dtype.is_integer else tf.float32
        whole = tf.distribute.get_replica_context().all_gather(tf.stop_gradient(tf.cast(part, carrier)), axis=0)
        return tf.ensure_shape(tf.cast(tf.stop_gradient(whole), part.dtype), [None, *part.shape[1:]])

    return tf.nest.map_structure(joined, structure)


def gather_outputs(adapter: ModelAdapter, outputs: Nest, piece: Piece, all_rows: Tensor | int) -> Nest:
    """The whole batch's outputs and masks, with a gradient through this replica's rows only.

    That gradient is divided by its share, as the loss will be multiplied by it.
    """

    def spliced(output: Tensor) -> Nest:
        whole = gather(output)
        if output.dtype.is_floating:
            own = tf.cast(output, tf.float64 if output.dtype == tf.float64 else tf.float32)
            constant = tf.stop_gradient(own)
            own = tf.cast(constant + (own - constant) / tf.cast(piece.share, own.dtype), output.dtype)
            whole = tf.concat([whole[: piece.start], own, whole[piece.start + piece.rows :]], 0)
        if isinstance(all_rows, int):  # Keras weighs each output's logged loss by this, where it is known.
            whole.set_shape([all_rows, *output.shape[1:]])
        return whole

    def joined(output: Nest) -> Nest:
        if output is None:
            return None
        # Keras's cross-entropies look for the logits in these two places, and clip the outputs if they find none.
        logits = adapter.logits_of(output)
        if logits is None and output.op.type in ACTIVATIONS:
            whole = ACTIVATIONS[output.op.type](spliced(output.op.inputs[0]))
        else:
            whole = spliced(output)
        adapter.annotate(whole, gather(adapter.mask_of(output)), None if logits is None else spliced(logits))
        return whole

    return tf.nest.map_structure(joined, outputs)
