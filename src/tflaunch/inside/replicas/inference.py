"""Whether an `evaluate` or `predict` of its own goes to the replicas. Only this process's take part."""

from __future__ import annotations

from collections.abc import Mapping, Sized
from typing import Any

import tensorflow as tf

from tflaunch.inside.cluster.joining import is_member
from tflaunch.inside.compat.model import Mode, ModelAdapter
from tflaunch.inside.job import Job
from tflaunch.inside.replicas import strategy
from tflaunch.inside.replicas.distribution import Distribution, is_worth_sharing
from tflaunch.inside.replicas.group import Group

DEFAULT_BATCH_SIZE = 32


def distribution_for(job: Job, adapter: ModelAdapter, mode: Mode, arguments: Mapping[str, Any]) -> Distribution | None:
    batches, rows = _size(arguments)
    if batches is not None and rows is not None and not is_worth_sharing(batches, rows):
        return None
    if job.plan.strategy == "multi_worker" and not is_member():
        return None
    local = strategy.local(job)
    return Distribution(adapter, mode, Group(job, local, spans_workers=False), batches) if local else None


def _size(arguments: Mapping[str, Any]) -> tuple[int | None, int | None]:
    """The call's batches and rows, each None if it is not known before the call."""
    x, steps = arguments.get("x"), arguments.get("steps")
    if isinstance(x, tf.data.Dataset):
        return steps or (count if (count := int(x.cardinality())) >= 0 else None), None
    first = next(iter(tf.nest.flatten(x)), None)
    if shape := tuple(getattr(first, "shape", ())):
        size = arguments.get("batch_size") or DEFAULT_BATCH_SIZE
        rows = min(shape[0] or 0, steps * size) if steps else shape[0] or 0
        return -(-rows // size), rows
    try:
        return steps or (len(x) if first is x and isinstance(x, Sized) else None), None
    except (TypeError, NotImplementedError, AttributeError):  # An endless PyDataset has no length.
        return None, None
