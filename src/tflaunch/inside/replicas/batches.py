"""Reading a batch from Keras's iterator, and cutting it into the replicas' pieces."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tflaunch.inside.compat.model import ModelAdapter
from tflaunch.inside.compat.protocols import DatasetIterator, Nest, Tensor
from tflaunch.inside.replicas.group import Group


class Batch(NamedTuple):
    data: Nest
    # The shapes that Keras would trace its step for, or None for the data's own.
    spec: Nest = None
    # What `scatter` makes of it, once that is on the replicas' devices.
    pieces: Any = None

    @property
    def has_optionals(self) -> bool:
        return any(part is None for part in tf.nest.flatten(self.data))

    @property
    def rows(self) -> int | None:
        """None if the batch's parts do not share a first dimension."""
        sizes = {part.shape[0] if part.shape.rank else None for part in _parts(self.data)}
        return sizes.pop() if len(sizes) == 1 else None


class Piece(NamedTuple):
    """A replica's part of a batch. The numbers of rows are tensors where the trace does not know them."""

    data: Nest
    replica: int
    share: Any
    # For putting the whole batch together again.
    start: Any = None
    rows: Any = None
    all_rows: Any = None


def next_batch(adapter: ModelAdapter, iterator: DatasetIterator) -> Batch | None:
    """The next batch, or None at the end."""
    optional = iterator.get_next_as_optional()
    if not optional.has_value():
        return None
    return Batch(data_of(optional), iterator.element_spec if adapter.traces_with_dataset_shapes() else None)


def data_of(optional: Any) -> Nest:
    return without_optionals(optional.get_value())


def without_optionals(data: Nest) -> Nest:
    """Keras carries a None input through tf.data as an empty Optional."""
    return tf.nest.map_structure(lambda part: None if isinstance(part, tf.experimental.Optional) else part, data)


def skip_step(adapter: ModelAdapter, iterator: DatasetIterator) -> Batch:
    """Read what one call of a step function would, and return the first batch of it."""
    first, *_ = (next_batch(adapter, iterator) for _ in range(adapter.steps_per_execution()))
    if first is None:
        raise StopIteration
    return first


def _parts(batch: Nest) -> list[Tensor]:
    return [part for part in tf.nest.flatten(batch) if part is not None]


def _traced_rows(part: Any) -> Any:
    """The rows of a tensor in a trace: a number where the trace knows it, as some layers need."""
    if part.shape[0] is not None:
        return part.shape[0]
    return tf.cast(part.nrows() if isinstance(part, tf.RaggedTensor) else tf.shape(part)[0], tf.int32)


def has_rows(batch: Nest, least: Any) -> Any:
    """In a trace, whether every part has the same number of rows, and at least this many."""
    first, *others = map(_traced_rows, _parts(batch))
    return tf.reduce_all([first >= least, *(tf.equal(each, first) for each in others)])


def bounds(replica: int, replicas: int, rows: Any) -> tuple[Any, Any]:
    return replica * rows // replicas, (replica + 1) * rows // replicas


def scatter(group: Group, batch: Nest) -> Nest:
    """In a trace: each of this process's pieces on its device, and an empty tensor that has the batch's rows."""
    rows, pieces = _traced_rows(_parts(batch)[0]), []
    for replica, device in enumerate(group.devices, group.first):
        piece = cut(batch, *bounds(replica, group.replicas, rows))
        with tf.device(device):
            pieces.append(tf.nest.map_structure(lambda part: tf.identity(part) if _is_movable(part) else part, piece))
    with tf.device("/device:CPU:0"):
        return tuple(pieces), tf.zeros([rows, 0])


def _is_movable(part: object) -> bool:
    return isinstance(part, tf.Tensor) and part.dtype != tf.string


def piece_of(group: Group, scattered: Nest, replica: int) -> Piece:
    pieces, whole = scattered
    rows = _traced_rows(whole)
    start, stop = bounds(replica, group.replicas, rows)
    share = tf.cast(stop - start, tf.float32) / tf.cast(rows, tf.float32)
    return Piece(pieces[replica - group.first], replica, share, start, stop - start, rows)


def concat(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(parts))
    return None if parts[0] is None else tf.concat(parts, 0)


def joined(batches: Sequence[Nest]) -> Nest:
    """These batches as one."""
    with tf.device("/device:CPU:0"):
        return tf.nest.map_structure(lambda *parts: concat(parts), *batches)


def added_gradients(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """An embedding's stay sparse, as some optimizers then leave its other rows alone."""

    def added(one: Any, other: Any) -> Any:
        if not isinstance(one, tf.IndexedSlices):
            return one + other
        return tf.IndexedSlices(
            concat([one.values, other.values]), concat([one.indices, other.indices]), one.dense_shape
        )

    return {name: added(each, second[name]) for name, each in first.items()}


def cut(batch: Nest, start: int, stop: int) -> Nest:
    def rows_of(part: Nest) -> Nest:
        if not isinstance(part, tf.SparseTensor):
            return part if part is None else part[start:stop]
        corner = tf.cast([start] + [0] * (part.shape.rank - 1), tf.int64)
        piece = tf.sparse.slice(part, corner, tf.concat([tf.cast([stop - start], tf.int64), part.dense_shape[1:]], 0))
        # The sizes that are known go in as constants, so that layers still find them in the shape.
        sizes = [piece.dense_shape[axis] if size is None or not axis else size for axis, size in enumerate(part.shape)]
        return tf.SparseTensor(piece.indices, piece.values, tf.stack([tf.cast(size, tf.int64) for size in sizes]))

    # Cut on the host, so that each device is sent only its own rows.
    with tf.device("/device:CPU:0"):
        return tf.nest.map_structure(rows_of, batch)


def fingerprint(batch: Nest) -> int:
    """A checksum of the targets, or of the inputs if there are none. Augmented inputs may rightly differ."""
    has_targets = isinstance(batch, tuple) and len(batch) > 1 and batch[1] is not None
    parts = tf.nest.flatten(_parts(batch[1] if has_targets else batch), expand_composites=True)
    return zlib.crc32(b"".join(tf.io.serialize_tensor(part).numpy() for part in parts))
