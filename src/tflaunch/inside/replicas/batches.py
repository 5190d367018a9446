"""Reading a batch from Keras's iterator, and cutting it into the replicas' pieces."""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple

import tensorflow as tf

from tflaunch.inside.compat.model import ModelAdapter
from tflaunch.inside.compat.protocols import DatasetIterator, Nest, Tensor


class Batch(NamedTuple):
    data: Nest
    # The shapes that Keras would trace its step for, or None for the data's own.
    spec: Nest = None

    @property
    def rows(self) -> int | None:
        """None if the batch's parts do not share a first dimension."""
        sizes = {part.shape[0] if part.shape.rank else None for part in _parts(self.data)}
        return sizes.pop() if len(sizes) == 1 else None


class Piece(NamedTuple):
    """A replica's part of a batch. When the batch is not split, all have the whole of it and only the first counts."""

    data: Nest
    split: bool
    start: Any
    rows: Any
    share: Tensor | float


def next_batch(adapter: ModelAdapter, iterator: DatasetIterator) -> Batch | None:
    """The next batch, or None at the end."""
    optional = iterator.get_next_as_optional()
    if not optional.has_value():
        return None
    # Keras carries a None input through tf.data as an empty Optional.
    data = tf.nest.map_structure(
        lambda part: None if isinstance(part, tf.experimental.Optional) else part, optional.get_value()
    )
    return Batch(data, iterator.element_spec if adapter.traces_with_dataset_shapes() else None)


def skip_step(adapter: ModelAdapter, iterator: DatasetIterator) -> Batch:
    """Read what one call of a step function would, and return the first batch of it."""
    first, *_ = (next_batch(adapter, iterator) for _ in range(adapter.model.steps_per_execution))
    if first is None:
        raise StopIteration
    return first


def _parts(batch: Nest) -> list[Tensor]:
    return [part for part in tf.nest.flatten(batch) if part is not None]


def traced_rows(batch: Nest) -> Any:
    """The rows of a batch in a trace: a number where the trace knows it, as some layers need."""
    first = _parts(batch)[0]
    if first.shape.rank == 0:
        return 1
    return tf.cast(tf.shape(first)[0], tf.int32) if first.shape[0] is None else first.shape[0]


def piece_of(batch: Nest, replica: int, replicas: int, split: bool) -> Piece:
    rows = traced_rows(batch)
    if not split:
        return Piece(batch, split, 0, rows, float(replica == 0))
    start, stop = replica * rows // replicas, (replica + 1) * rows // replicas
    share = tf.cast(stop - start, tf.float32) / tf.cast(rows, tf.float32)
    return Piece(_cut(batch, start, stop), split, start, stop - start, share)


def _cut(batch: Nest, start: int, stop: int) -> Nest:
    def rows_of(part: Nest) -> Nest:
        if not isinstance(part, tf.SparseTensor):
            return part if part is None else part[start:stop]
        corner = tf.cast([start] + [0] * (part.shape.rank - 1), tf.int64)
        piece = tf.sparse.slice(part, corner, tf.concat([tf.cast([stop - start], tf.int64), part.dense_shape[1:]], 0))
        piece.set_shape([None, *part.shape[1:]])
        return piece

    # Cut on the host, so that each device is sent only its own rows.
    with tf.device("/device:CPU:0"):
        return tf.nest.map_structure(rows_of, batch)


def fingerprint(batch: Nest) -> int:
    """A checksum of the targets, or of the inputs if there are none. Augmented inputs may rightly differ."""
    has_targets = isinstance(batch, tuple) and len(batch) > 1 and batch[1] is not None
    parts = tf.nest.flatten(_parts(batch[1] if has_targets else batch), expand_composites=True)
    return zlib.crc32(b"".join(tf.io.serialize_tensor(part).numpy() for part in parts))
