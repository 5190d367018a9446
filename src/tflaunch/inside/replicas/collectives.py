"""What replicas exchange within a step. Every function here is called by all of them, in a replica's context."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import tensorflow as tf

from tflaunch.inside.compat import graphs
from tflaunch.inside.compat.protocols import Nest, Tensor
from tflaunch.inside.replicas.batches import concat
from tflaunch.inside.replicas.group import Group
from tflaunch.inside.replicas.recipe import Merge

# In the name of each operation whose result is the same on every replica.
EXCHANGED = "tflaunch_exchanged"
GATHERABLE = (tf.float32, tf.float64, tf.int64)


class Change(NamedTuple):
    old: Any
    # One for each piece that this replica has run, each of which started from `old`.
    new: Sequence[Any]
    merge: Merge


def all_reduce(values: Sequence[Nest]) -> list[Nest]:
    """Each value summed over the replicas, in the way that the strategy has for gradients. A None stays None.

    No gradient flows through it.
    """
    sums, context = list(values), tf.distribute.get_replica_context()
    # A collective takes one dtype, and on GPUs it refuses bfloat16.
    for dtype in dict.fromkeys(value.dtype for value in values if value is not None):
        places = [place for place, value in enumerate(values) if value is not None and value.dtype == dtype]
        sent = [tf.cast(values[place], tf.float32) if dtype == tf.bfloat16 else values[place] for place in places]
        for place, value in zip(places, context.merge_call(_sum_each, args=tuple(sent))):
            sums[place] = _marked(tf.cast(value, dtype) if dtype == tf.bfloat16 else value)
    return sums


def _sum_each(strategy: Any, *values: Nest) -> Nest:
    # The context's own all_reduce registers a gradient for good, and with it keeps the whole model in memory.
    return strategy.extended.batch_reduce_to("SUM", [(value, value) for value in values])


def all_reduce_with_gradient(value: Tensor) -> Tensor:
    (summed,) = all_reduce([tf.stop_gradient(value)])
    graphs.RECORD_ON_TAPES.get()("all_reduce", [summed], [value], lambda gradient: [all_reduce_with_gradient(gradient)])
    return cast(Tensor, summed)


def total(group: Group, value: Tensor) -> Any:
    """A small tensor summed over the replicas, with no gradient. Within a process, copies beat a collective."""
    value = tf.stop_gradient(value)
    return all_reduce([value])[0] if group.spans_workers else _marked(tf.add_n(_on_each_replica(value)))


def total_gradients(group: Group, gradients: Sequence[Nest]) -> list[Nest]:
    """As `all_reduce`. A float16 gradient that overflows for the whole batch is infinite, so its step is skipped."""
    by_copies = [isinstance(each, tf.IndexedSlices) and not group.spans_workers for each in gradients]
    sums = all_reduce([None if copied else each for each, copied in zip(gradients, by_copies)])
    for place, own in enumerate(gradients):
        if by_copies[place]:
            sums[place] = tf.IndexedSlices(gather(group, own.values), gather(group, own.indices), own.dense_shape)
        elif is_cast_from_float16(own):
            sums[place] = overflowing(sums[place])
    return sums


def overflowing(gradient: Any) -> Any:
    """As it would be in float16."""
    return tf.where(tf.abs(gradient) > tf.float16.max, tf.constant(math.inf, gradient.dtype), gradient)


def is_cast_from_float16(gradient: Nest) -> bool:
    if not isinstance(gradient, tf.Tensor):
        return False
    kind, inputs = gradient.op.type, gradient.op.inputs
    if kind in ("AddN", "AddV2", "Identity"):  # A regularizer's gradient has been added.
        return any(map(is_cast_from_float16, inputs))
    return bool(kind == "Cast" and inputs[0].dtype == tf.float16)


def gather(group: Group, structure: Nest) -> Nest:
    """Every replica's rows, joined in order. No gradient flows through it."""

    def joined(part: Nest) -> Nest:
        if not tf.is_tensor(part):
            return part
        if not group.spans_workers:
            constant = tf.nest.map_structure(tf.stop_gradient, part, expand_composites=True)
            return _marked(concat(_on_each_replica(constant)))
        if part.dtype == tf.string:
            raise ValueError("its loss needs the whole batch, and workers cannot exchange the strings in it")
        carrier = part.dtype if part.dtype in GATHERABLE else tf.int64 if part.dtype.is_integer else tf.float32
        whole = tf.distribute.get_replica_context().all_gather(tf.stop_gradient(tf.cast(part, carrier)), axis=0)
        return _marked(tf.ensure_shape(tf.cast(tf.stop_gradient(whole), part.dtype), [None, *part.shape[1:]]))

    return tf.nest.map_structure(joined, structure)


def merged(group: Group, replica: int, shares: Sequence[Any], changes: Sequence[Change]) -> list[Tensor]:
    """The value that each change would have led to on one device. Like changes are joined, to keep the graph small."""
    alike: dict[tuple[Merge, object], list[int]] = {}
    for place, change in enumerate(changes):
        alike.setdefault((change.merge, change.old.dtype), []).append(place)
    joined = [
        Change(
            _flat([changes[each].old for each in places]),
            list(map(_flat, zip(*(changes[each].new for each in places)))),
            merge,
        )
        for (merge, _), places in alike.items()
    ]
    values = {}
    for places, value in zip(alike.values(), _merged(group, replica, shares, joined)):
        parts = tf.split(value, [changes[each].old.shape.num_elements() for each in places])
        values.update({each: tf.reshape(part, changes[each].old.shape) for each, part in zip(places, parts)})
    return [values[place] for place in range(len(changes))]


def _flat(values: Sequence[Any]) -> Any:
    return tf.concat([each if each.shape.rank == 1 else tf.reshape(each, [-1]) for each in values], 0)


def _merged(group: Group, replica: int, shares: Sequence[Any], changes: Sequence[Change]) -> list[Tensor]:
    weights = {Merge.MEAN: shares, Merge.SUM: [1.0] * len(shares), Merge.FIRST: [float(replica == 0)]}
    dtype = (
        tf.float32 if all(each.old.dtype.is_floating and each.old.dtype.size < 8 for each in changes) else tf.float64
    )
    added = [each for each in changes if each.merge in weights]

    def own_delta(old: Any, new: Sequence[Any], merge: Merge) -> Any:
        start, pairs = _start(old), zip(new, weights[merge])
        return tf.add_n([tf.cast(_wide(each) - start, dtype) * tf.cast(weight, dtype) for each, weight in pairs])

    # Joined into one vector, as each exchange costs a round trip however small it is.
    deltas = [own_delta(*each) for each in added]
    sizes = [each.old.shape.num_elements() for each in added]
    sums = iter(tf.split(total(group, tf.concat(deltas, 0)), sizes) if added else ())

    def result(old: Any, new: Any, merge: Merge) -> Any:
        if merge not in weights:
            extreme = tf.reduce_max if merge is Merge.MAX else tf.reduce_min
            return tf.cast(extreme(gather(group, _wide(tf.stack(new))), axis=0), old.dtype)
        delta, start = next(sums), _start(old)
        return tf.cast(start + tf.cast(delta if old.dtype.is_floating else tf.round(delta), start.dtype), old.dtype)

    return [result(*each) for each in changes]


def _start(old: Any) -> Any:
    """What a change is counted from. A running best may begin at infinity."""
    wide = _wide(old)
    return tf.where(tf.math.is_finite(wide), wide, tf.zeros_like(wide)) if wide.dtype.is_floating else wide


def _wide(value: Any) -> Any:
    return value if value.dtype == tf.float64 else tf.cast(value, tf.float32 if value.dtype.is_floating else tf.int64)


def _on_each_replica(value: Nest) -> list[Nest]:
    # In a function, which the strategy hands over as it is.
    def collect(strategy: Any, holders: object) -> object:
        values = [holder() for holder in strategy.experimental_local_results(holders)]
        return lambda: values

    return list(tf.distribute.get_replica_context().merge_call(collect, args=(lambda: value,))())


def _marked(value: Nest) -> Nest:
    return tf.nest.map_structure(lambda part: tf.identity(part, name=EXCHANGED), value, expand_composites=True)
