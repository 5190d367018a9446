"""Where a fit is in its input, and getting there again.

A resumed fit goes through the steps that it has done with no training and no callbacks, and reads their input again.
That leaves shuffles, generators and augmentation where they were, whatever the input is made of.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tflaunch.inside.cluster.agreeing import agree
from tflaunch.inside.compat.model import ModelAdapter
from tflaunch.inside.compat.protocols import DatasetIterator, Nest
from tflaunch.inside.job import Job
from tflaunch.inside.replicas import batches
from tflaunch.inside.replicas.batches import Batch

# Past this, getting back to work matters more than reading the same batches as an uninterrupted run.
REPLAY_S = 120.0
STEPS_BETWEEN_CLOCKS = 8


class Rereader:
    """Reads and drops the input of the steps that an earlier run has done."""

    def __init__(self, job: Job, adapter: ModelAdapter, needs_every_batch: bool) -> None:
        self.job = job
        self.adapter = adapter
        self.is_reading = True
        self._needs_every_batch = needs_every_batch
        self._deadline = time.monotonic() + REPLAY_S
        self._reads = 0

    def skip(self, iterator: DatasetIterator, *, settles_order: bool) -> None:
        """An epoch's first batch settles the order of arrays, so the rest is read only of the epoch that goes on."""
        if not self.is_reading or not (self._needs_every_batch or settles_order):
            return
        batches.skip_step(self.adapter, iterator)
        self._reads += 1
        if self._reads % STEPS_BETWEEN_CLOCKS == 0 and any(
            agree(self.job, "replay", time.monotonic() > self._deadline)
        ):
            self.is_reading = False
            self.job.notice(
                f"warning: reading the input that was already used takes over {REPLAY_S:g}s, so the rest is skipped; "
                "batches will come in another order than in an uninterrupted run"
            )


def peek(adapter: ModelAdapter, iterator: DatasetIterator) -> tuple[Batch, DatasetIterator]:
    """The next batch, and an iterator that has what one call of the step function would have read."""
    taken: list[Nest] = []
    for _ in range(int(adapter.model.steps_per_execution or 1)):
        if (optional := iterator.get_next_as_optional()).has_value():
            taken.append(optional.get_value())
    if not taken:
        raise StopIteration
    with tf.device("/device:CPU:0"):
        dataset = tf.data.Dataset.from_generator(lambda: iter(taken), output_signature=iterator.element_spec)
    first = batches.next_batch(adapter, iter(dataset))
    assert first
    return first, iter(dataset)


def is_stream(adapter: ModelAdapter, data: object) -> bool:
    return isinstance(data, (tf.data.Dataset, tf.distribute.DistributedDataset)) or is_python_stream(adapter, data)


def is_python_stream(adapter: ModelAdapter, data: Any) -> bool:
    return isinstance(data, (adapter.keras.utils.Sequence, Iterator)) or hasattr(data, "batch_sampler")
