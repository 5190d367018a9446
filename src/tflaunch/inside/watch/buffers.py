"""Noting the script's shuffle buffers and caches, which are the usual reason why a job fills the host's memory."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from tflaunch.inside.compat import tensorflow as compat
from tflaunch.inside.job import Job
from tflaunch.inside.notices import script_place
from tflaunch.inside.patches import Feature, Patch
from tflaunch.protocol.progress import BUFFERS, Buffer


class Buffers:
    def __init__(self) -> None:
        self.by_place: dict[tuple[str, str], Buffer] = {}


def _shuffle(job: Job, shuffle: Callable[[Any, Any], object], dataset: Any, size: Any) -> object:
    shuffled = shuffle(dataset, size)
    _note(job, "shuffle buffer", dataset, size)
    return shuffled


def _cache(job: Job, cache: Callable[[Any, Any], object], dataset: Any, filename: Any) -> object:
    cached = cache(dataset, filename)
    if isinstance(filename, str) and not filename:
        _note(job, "cache", dataset, -1)
    return cached


def _note(job: Job, kind: str, dataset: Any, size: Any) -> None:
    """A negative `size` is all of the elements."""
    tf, known = sys.modules["tensorflow"], job.state(Buffers).by_place
    if not tf.executing_eagerly() or (kind, place := script_place()) in known:
        return
    with contextlib.suppress(Exception):  # This only watches.
        elements = min((each for each in (int(size), int(dataset.cardinality())) if each >= 0), default=None)
        each = _bytes_of(tf.nest.flatten(dataset.element_spec))
        known[kind, place] = buffer = Buffer(kind, place, elements, elements * each if elements and each else None)
        if job.plan.progress_dir:
            with open(os.path.join(job.plan.progress_dir, BUFFERS), "a") as file:
                file.write(json.dumps(buffer) + "\n")


def _bytes_of(specs: list[Any]) -> int | None:
    tf = sys.modules["tensorflow"]
    if all(
        isinstance(each, tf.TensorSpec) and each.shape.is_fully_defined() and each.dtype != tf.string for each in specs
    ):
        return int(sum(each.shape.num_elements() * each.dtype.size for each in specs))
    return None


NOTED = Feature(
    "naming a shuffle buffer or a cache that fills the memory",
    lambda plan: True,
    (
        Patch(compat.SHUFFLE_STAGE, _shuffle),
        Patch(compat.CACHE_STAGE, _cache),
    ),
    required=lambda plan: False,
)
