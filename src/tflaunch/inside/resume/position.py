"""Where a fit is in its input, and getting there again.

A resumed fit goes through the steps that it has done with no training and no callbacks, and reads their input again.
That leaves shuffles, generators and augmentation where they were, whatever the input is made of.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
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
        self._each = adapter.steps_per_execution()
        self._needs_every_batch = needs_every_batch
        self._deadline = time.monotonic() + REPLAY_S
        self._reads = 0
        # The newest iterator, and the calls of the step function that it has left out.
        self._left_out: tuple[DatasetIterator | None, int] = None, 0

    def iterator_past(self, calls: int, dataset: Any, skip: Callable[[int], Any]) -> DatasetIterator:
        iterator: DatasetIterator = iter(skip(calls * self._each) if calls > 0 else dataset)
        self._left_out = iterator, calls
        return iterator

    def skip(self, iterator: DatasetIterator, *, settles_order: bool) -> None:
        """An epoch's first batch settles the order of arrays, so the rest is read only of the epoch that goes on."""
        if iterator is self._left_out[0] and self._left_out[1] > 0:
            self._left_out = iterator, self._left_out[1] - 1
            return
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


def calls_to_replay(saved: dict[str, Any], epoch: int, dataset: Any, arguments: dict[str, Any], each: int) -> int:
    """How many replayed calls, of `each` steps, read from an iterator that is made for this epoch. 0 if unknown."""
    calls = {**saved["steps"], saved["epoch"]: saved["step"]}
    if arguments["steps_per_epoch"] is None:
        return int(calls.get(epoch, 0))
    size, remaining = int(dataset.cardinality()), sum(count for number, count in calls.items() if number >= epoch)
    if size == tf.data.UNKNOWN_CARDINALITY or arguments["steps_per_epoch"] % each:
        return 0
    return int(remaining if size == tf.data.INFINITE_CARDINALITY else min(remaining, -(-size // each)))


def shapes_of(batch: Nest) -> list[list[int]] | None:
    parts = tf.nest.flatten(batch)
    return [part.shape.as_list() for part in parts] if all(isinstance(part, tf.Tensor) for part in parts) else None


def zeros(spec: Nest, shapes: list[list[int]]) -> Nest:
    parts = [tf.zeros(shape, each.dtype) for each, shape in zip(tf.nest.flatten(spec), shapes)]
    return tf.nest.pack_sequence_as(spec, parts)


def peek(adapter: ModelAdapter, iterator: DatasetIterator) -> tuple[Batch, DatasetIterator]:
    """The next batch, and an iterator that has what one call of the step function would have read."""
    taken: list[Nest] = []
    for _ in range(adapter.steps_per_execution()):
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
