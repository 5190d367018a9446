"""Choosing the rows of a check."""

from __future__ import annotations

import base64
import math
from typing import Any

import tensorflow as tf

from tflaunch.inside.compat.protocols import Graph, Nest
from tflaunch.inside.replicas import batches
from tflaunch.inside.replicas.batches import Batch
from tflaunch.inside.replicas.group import Group, Task

# A check may take as many rows as make this many bytes of tensors, of which it holds a part at any one time.
MOST_BYTES = 2**28
MOST_SAMPLES, MOST_PARTS = 3, 16
# Uncompiled, as in a check, a row takes up to so many times the memory that it takes in the step.
COST_OF_A_ROW, COST_OF_A_COMPILED_ROW = 2, 6


def plans(task: Task, batch: Batch, piece: int, graph: Graph | None) -> list[tuple[int, ...]]:
    """The sizes of a first check's samples. Each further plan is for a model that fails on the one before it.

    `piece` is a replica's rows. `graph` is one device's trace, given for a step with the script's own code.
    """
    assert batch.rows
    replicas = max(task.group.replicas, 2)
    # Enough for pieces of unequal size and, where possible, no more than a replica takes of the batch.
    few = min(batch.rows, 2 * replicas + 1, max(piece, replicas + 1))
    if graph is None:
        return list(dict.fromkeys([(few,), (max(few, piece),)]))
    # The script's code may mix rows only once there are enough of them.
    most_bytes = min([MOST_BYTES, *(mib * 2**20 // 4 for mib in task.job.plan.limits_mib.values())])
    affordable = min(batch.rows, batch.rows * most_bytes // max(_bytes_made(graph, batch), 1))
    many = max(affordable, piece // (COST_OF_A_COMPILED_ROW if task.adapter.uses_xla() else COST_OF_A_ROW))
    uneven = max(few, many - (many % replicas == 0))  # Pieces of unequal size show more.
    large = (uneven,) * min(MOST_SAMPLES, batch.rows // uneven)
    # Large pieces may hide what small ones show: each may hold the batch's maximum, for example.
    small = (few,) * 2 if few < uneven else ()
    return list(dict.fromkeys([large + small, large, (few,), (max(few, piece, affordable),)]))


def _bytes_made(graph: Any, batch: Batch) -> int:
    """By all of a step's operations. An open first size is the batch's rows, and another its largest other size."""
    parts = (part for part in tf.nest.flatten(batch.data, expand_composites=True) if part is not None)
    largest = max(size for part in parts for size in (1, *part.shape[1:]))
    made = (each for operation in graph.get_operations() for each in operation.outputs if each.shape.rank)
    return sum(
        each.dtype.size * (each.shape[0] or batch.rows) * math.prod(size or largest for size in each.shape[1:])
        for each in made
    )


def sample(group: Group, batch: Batch, count: int, number: int) -> Batch:
    """`count` rows from all over the batch, the same on every worker. Each `number` gives other rows or pieces."""
    assert batch.rows
    own = group.own_rows(batch.rows)
    wanted = min(len(own), -(-count * len(group.devices) // group.replicas)) if count < batch.rows else len(own)
    parts = min(wanted, MOST_PARTS)
    rows = []
    for part in range(parts):
        # Evenly spaced runs of rows, which wrap around.
        start = (part * wanted // parts * len(own) // wanted + number * max(1, wanted // parts)) % len(own)
        stop = start + (part + 1) * wanted // parts - part * wanted // parts
        runs = [own[start:stop], own[: max(0, stop - len(own))]]
        rows += [batches.cut(batch.data, run.start, run.stop) for run in runs if run]
    if group.spans_workers:
        sent = group.agree("check rows", [_to_text(row) for row in rows])
        rows = [_from_text(row, like=rows[0]) for of_worker in sent for row in of_worker]
    # The step is traced for the dataset's shapes, unless those fix the number of rows.
    is_open = all(spec.shape[:1].as_list() == [None] for spec in tf.nest.flatten(batch.spec) if hasattr(spec, "shape"))
    return Batch(batches.cut(batches.joined(rows), 0, count), batch.spec if is_open else None)


def _to_text(row: Nest) -> list[str | None]:
    parts = tf.nest.flatten(row, expand_composites=True)
    return [None if part is None else base64.b64encode(tf.io.serialize_tensor(part).numpy()).decode() for part in parts]


def _from_text(texts: list[str | None], like: Nest) -> Nest:
    pairs = zip(texts, tf.nest.flatten(like, expand_composites=True))
    parts = [None if text is None else tf.io.parse_tensor(base64.b64decode(text), part.dtype) for text, part in pairs]
    return tf.nest.pack_sequence_as(like, parts, expand_composites=True)
