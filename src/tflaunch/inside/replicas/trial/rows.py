"""Choosing the rows of a trial."""

from __future__ import annotations

import base64

import tensorflow as tf

from tflaunch.inside.compat.protocols import Nest
from tflaunch.inside.replicas import batches
from tflaunch.inside.replicas.batches import Batch
from tflaunch.inside.replicas.group import Group


def few(group: Group, rows: int) -> int:
    """Enough for pieces of unequal size and, where possible, no more than a replica takes of the batch."""
    replicas = group.replicas
    return min(rows, 2 * replicas + 1, max(rows // replicas, replicas + 1) if group.on_gpus else rows)


def sample(group: Group, batch: Batch, count: int, number: int) -> Batch:
    """`count` rows from all over the batch, the same on every worker. Each `number` gives other rows or pieces."""
    assert batch.rows
    own = group.own_rows(batch.rows)
    wanted = min(len(own), -(-count * len(group.devices) // group.replicas)) if count < batch.rows else len(own)
    places = [own[(step * len(own) // wanted + number) % len(own)] for step in range(wanted)]
    rows = [batches.cut(batch.data, place, place + 1) for place in places]
    if group.spans_workers:
        sent = group.agree("trial rows", [_to_text(row) for row in rows])
        rows = [_from_text(row, like=rows[0]) for of_worker in sent for row in of_worker]
    # The step is traced for the dataset's shapes, unless those fix the number of rows.
    is_open = all(spec.shape[:1].as_list() == [None] for spec in tf.nest.flatten(batch.spec) if hasattr(spec, "shape"))
    return Batch(batches.joined(rows[:count]), batch.spec if is_open else None)


def _to_text(row: Nest) -> list[str | None]:
    parts = tf.nest.flatten(row, expand_composites=True)
    return [None if part is None else base64.b64encode(tf.io.serialize_tensor(part).numpy()).decode() for part in parts]


def _from_text(texts: list[str | None], like: Nest) -> Nest:
    pairs = zip(texts, tf.nest.flatten(like, expand_composites=True))
    parts = [None if text is None else tf.io.parse_tensor(base64.b64decode(text), part.dtype) for text, part in pairs]
    return tf.nest.pack_sequence_as(like, parts, expand_composites=True)
