"""Batch norm on replicas: with the whole batch's statistics, or with those of each replica's own rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tflaunch.inside.job import Job
from tflaunch.inside.replicas import collectives
from tflaunch.inside.replicas.group import Group
from tflaunch.inside.replicas.tracing import current_pass

# With fewer rows a replica's statistics are so noisy that the model ends worse.
ENOUGH_ROWS = 32
# The name of a constant in a check's graph. Set to false, it makes batch norm use its moving statistics.
USES_BATCH_STATISTICS = "tflaunch_uses_batch_statistics"


def is_synchronized(choice: str, rows: int, replicas: int) -> bool:
    return rows // replicas < ENOUGH_ROWS if choice == "auto" else choice == "synchronized"


def statistics(job: Job, moments: Callable[..., tuple[Any, Any]], layer: Any, inputs: Any) -> tuple[Any, Any]:
    if not (current := current_pass(job)):
        return moments(layer, inputs)
    is_wanted = not current.turn and (current.synchronizes or getattr(layer, "synchronized", False))
    if not current.notes and not (is_wanted and current.is_in_own_graph()):
        current.has_own_statistics = True
        return moments(layer, inputs)
    # Keras's own way to synchronize loses digits, and forgets a mask.
    attributes, asked = vars(layer), getattr(layer, "synchronized", False)
    attributes["synchronized"] = False
    try:
        mean, variance = moments(layer, inputs)
    finally:
        attributes["synchronized"] = asked
    if current.notes:
        chosen = tf.constant(True, name=USES_BATCH_STATISTICS)
        moving = [
            tf.reshape(tf.cast(each, mean.dtype), tf.shape(mean)) for each in (layer.moving_mean, layer.moving_variance)
        ]
        return tf.where(chosen, mean, moving[0]), tf.where(chosen, variance, moving[1])
    assert current.piece
    mask = getattr(moments, "keywords", {}).get("mask")
    if mask is None:
        count = tf.size(inputs) // tf.size(mean)
    else:
        count = tf.math.count_nonzero(mask)
        mean, variance = (tf.where(count > 0, each, tf.zeros_like(each)) for each in (mean, variance))
    mean, variance, count = _combined(current.task.group, current.piece.replica, mean, variance, count)
    if current.task.adapter.corrects_moving_variance(layer):
        current.corrections[id(layer.moving_variance)] = count / tf.maximum(count - 1, 1)
    return mean, variance


def _combined(group: Group, replica: int, mean: Any, variance: Any, count: Any) -> tuple[Any, Any, Any]:
    """One exchange gives every replica the figures of all. A sum of squares would lose digits to a large mean."""
    own = tf.stack([mean, variance, tf.fill(tf.shape(mean), tf.cast(count, mean.dtype))])
    around = [[0, 0], [replica, group.replicas - replica - 1], *[[0, 0]] * mean.shape.rank]
    means, variances, counts = tf.unstack(
        collectives.all_reduce_with_gradient(tf.pad(tf.expand_dims(own, 1), around)), 3
    )
    counts = tf.stop_gradient(counts)
    shares = tf.math.divide_no_nan(counts, total := tf.reduce_sum(counts, 0))
    overall = tf.reduce_sum(shares * means, 0)
    return overall, tf.reduce_sum(shares * (variances + tf.square(means - overall)), 0), total


def moving_average(job: Job, assign: Callable[..., object], layer: object, variable: object, value: Any) -> object:
    """Keras 2's fused kernel, which cannot be synchronized, feeds the unbiased variance to the moving one."""
    factor = current.corrections.get(id(variable)) if (current := current_pass(job)) else None
    return assign(layer, variable, value if factor is None else value * tf.cast(factor, value.dtype))
