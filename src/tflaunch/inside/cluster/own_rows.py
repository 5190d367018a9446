"""Decoding only this worker's rows of a tf.data pipeline.

The maps before the batch are moved to the pipeline's end. Every worker shuffles and batches the undecoded rows as the
script would have, and runs the maps on its own part of each batch. The other rows are filler: copies of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from tflaunch.inside.cluster import map_functions
from tflaunch.inside.compat import datasets
from tflaunch.inside.compat.datasets import Dataset, Kind, MapFunction
from tflaunch.inside.compat.protocols import Nest, Tensor
from tflaunch.inside.patches import Feature
from tflaunch.protocol.messages import debug

# More than any pipeline reads ahead.
REMEMBERED_BATCHES = 4096
Function = TypeVar("Function")
# AutoGraph has nothing to convert here, and warns where it cannot read a function's source.
_plain: Callable[[Function], Function] = tf.autograph.experimental.do_not_convert


class Share(NamedTuple):
    """Which worker this is. `replicas` counts those of all workers."""

    rank: int
    workers: int
    replicas: int

    def bounds(self, rows: Any) -> tuple[Any, Any]:
        """The rows of this worker's replicas. A batch too small to give each replica one is not split."""
        start, stop = self.rank * rows // self.workers, (self.rank + 1) * rows // self.workers
        is_split = rows >= self.replicas
        return tf.where(is_split, start, tf.zeros_like(rows)), tf.where(is_split, stop, rows)


class _Pipeline(NamedTuple):
    source: Dataset
    # The stages after the source, in order, on either side of the last batch.
    before: list[Dataset]
    batch: Dataset
    after: list[Dataset]


class OwnRows:
    """`dataset` has the original's batches in this worker's rows, and filler in the others."""

    def __init__(self, original: Dataset, share: Share) -> None:
        """Raises ValueError, with the reason, for a pipeline that cannot be split."""
        self._share = share
        # It owns the tables, Python functions and shuffles' state that the split pipeline uses.
        self._original = original
        self._pipeline = pipeline = _take_apart(original)
        with tf.device("/device:CPU:0"):
            # For each recent batch, a checksum of this worker's rows and one of all the undecoded rows.
            self._log = tf.Variable(tf.zeros((REMEMBERED_BATCHES, 2), tf.int64), trainable=False)
            self._logged = tf.Variable(0, dtype=tf.int64, trainable=False)
            rows = self._undecoded_batches(pipeline).map(self._cut)
            self.dataset = self._whole_batches(_decoded(rows.unbatch(), pipeline), pipeline)
        if self.dataset.element_spec != original.element_spec:
            raise ValueError("the split pipeline's shapes would differ")

    def skipping(self, batches: int) -> Dataset:
        """`dataset` without its first batches, which are not decoded."""
        with tf.device("/device:CPU:0"):
            rows = self._undecoded_batches(self._pipeline).skip(batches).map(self._cut)
            return self._whole_batches(_decoded(rows.unbatch(), self._pipeline), self._pipeline, skipped=batches)

    def fingerprints(self, batch: Nest) -> list[int]:
        """Checksums of the undecoded rows behind a batch that was just read, for the workers to compare.

        There are several if this worker had the same rows in several recent batches.
        """
        log = self._log.numpy()
        return sorted(set(log[log[:, 0] == self._key(batch).numpy(), 1].tolist()))

    def _key(self, batch: Nest) -> Tensor:
        first = tf.nest.flatten(batch)[0]
        start, stop = self._share.bounds(tf.shape(first, tf.int64)[0])
        return _checksum([first[start:stop]])

    def _undecoded_batches(self, pipeline: _Pipeline) -> Dataset:
        dataset = pipeline.source
        for stage in (*pipeline.before, pipeline.batch, *pipeline.after):
            kind = datasets.kind_of(stage)
            if kind is Kind.BATCH and not all(spec.shape.is_fully_defined() for spec in _specs(dataset)):
                dataset = dataset.map(self._packed)
            if kind in (Kind.MAP, Kind.OPTIONS, Kind.PREFETCH):
                # This holds the stage's place, as TensorFlow would fuse a shuffle with a repeat that follows it.
                dataset = dataset.take(2**62)
            else:
                dataset = datasets.put_on(stage, dataset)
        return dataset

    @_plain
    def _packed(self, *row: Nest) -> Nest:
        """Rows that differ in shape until they are decoded are batched as strings."""
        # A map with state is not run ahead, which could start a shuffle's next pass on one worker only.
        self._logged.read_value()
        return tf.nest.map_structure(
            lambda part: part if part.shape.is_fully_defined() else tf.io.serialize_tensor(part), row
        )

    @_plain
    def _cut(self, *batch: Nest) -> Nest:
        """This worker's rows, each with a label: its batch's size and checksum."""
        parts = tf.nest.flatten(batch)
        size = tf.shape(parts[0], tf.int64)[0]
        start, stop = self._share.bounds(size)
        # As in an unsplit pipeline, inputs that were augmented earlier may rightly differ between the workers.
        targets = tf.nest.flatten(batch[1]) if len(batch) > 1 else parts
        label = tf.stack([size, _checksum(targets)])
        return (tf.tile(label[None], [stop - start, 1]), *(part[start:stop] for part in parts))

    def _whole_batches(self, rows: Dataset, pipeline: _Pipeline, skipped: int = 0) -> Dataset:
        original = self._original.skip(skipped) if skipped else self._original

        @_plain
        def count(size: Tensor) -> Any:
            start, stop = self._share.bounds(size)
            return stop - start

        @_plain
        def filled(size: Tensor, own: Dataset) -> Dataset:
            # They repeat to fill the batch, in such a way that the first of them falls in its own place.
            start, _ = self._share.bounds(size)
            return own.repeat().skip(-start % count(size)).take(size).batch(size)

        @_plain
        def finished(labels: Any, *parts: Tensor) -> Nest:
            batch = [tf.ensure_shape(part, spec.shape) for part, spec in zip(parts, _specs(pipeline.batch))]
            for stage in _of_kind(Kind.MAP, pipeline.after):
                batch = datasets.map_function(stage)(*batch)
            entry = tf.stack([self._key(batch), labels[0, 1]])
            self._log.scatter_nd_update([[self._logged.assign_add(1) % REMEMBERED_BATCHES]], [entry])
            return tf.nest.pack_sequence_as(original.element_spec, batch)

        dataset = rows.group_by_window(_plain(lambda label, *_: label[0]), filled, window_size_func=count).map(finished)
        if (batches := original.cardinality()) != tf.data.UNKNOWN_CARDINALITY:
            dataset = dataset.apply(tf.data.experimental.assert_cardinality(batches))
        if prefetches := _of_kind(Kind.PREFETCH, pipeline.after):
            dataset = datasets.put_on(prefetches[-1], dataset)
        elif _of_kind(Kind.PREFETCH, pipeline.before):
            dataset = dataset.prefetch(1)
        return dataset.with_options(original.options())


def split(dataset: object, share: Share) -> OwnRows | None:
    """None if this worker must read all of this input."""
    try:
        own_rows = OwnRows(dataset, share)
    except Exception as reason:  # The script's own pipeline is always right.
        debug(f"every worker reads all of the training input: {reason}")
        return None
    debug("each worker runs the input's maps on its own rows only")
    return own_rows


def _take_apart(dataset: Dataset) -> _Pipeline:
    if not isinstance(dataset, tf.data.Dataset):
        raise ValueError("it is not a tf.data.Dataset")
    if dataset.options().deterministic is False:
        raise ValueError("its options allow any order")
    after: list[Dataset] = []
    batch = dataset
    while (kind := datasets.kind_of(batch)) is not Kind.BATCH:
        if kind is None:
            raise ValueError(f"it ends with a {datasets.name_of(batch)}, and not with a plain batch")
        if kind is Kind.MAP and not map_functions.keeps_rows_apart(datasets.map_function(batch)):
            raise ValueError("a map after the batch could mix rows")
        after.insert(0, batch)
        batch = datasets.input_of(batch)
    if not all(map(datasets.keeps_order, [batch, *after])):
        raise ValueError("a stage allows any order")

    before: list[Dataset] = []
    stage = datasets.input_of(batch)
    while not (reason := _why_it_stays(stage, dataset)):
        before.insert(0, stage)
        stage = datasets.input_of(stage)
    if not (maps := _of_kind(Kind.MAP, before)):
        raise ValueError(reason)
    if not all(map(_is_dense, [batch, dataset])):
        raise ValueError("its batches are not all dense tensors")
    if any(map(datasets.functions_of, datasets.all_stages(stage))):
        debug(f"every worker reads all of the training input's first stages: {reason}")
    return _Pipeline(datasets.input_of(maps[0]), before[before.index(maps[0]) :], batch, after)


def _why_it_stays(stage: Dataset, pipeline: Dataset) -> str | None:
    """Why this stage, and so all before it, must see every row."""
    kind = datasets.kind_of(stage)
    if kind in (None, Kind.BATCH):
        return f"no map comes between its {datasets.name_of(stage)} and the batch"
    if not datasets.keeps_order(stage):
        return "a map allows any order"
    if not _is_dense(datasets.input_of(stage)):
        return "a stage's input is not all dense tensors"
    return map_functions.why_every_row_is_needed(stage, pipeline) if kind is Kind.MAP else None


def _decoded(rows: Dataset, pipeline: _Pipeline) -> Dataset:
    """Run the maps on labelled rows, each as parallel as the script made it."""
    packed = _specs(pipeline.source)
    for stage in _of_kind(Kind.MAP, pipeline.before):
        # The script's Python is not traced again, as what it refers to may have changed since.
        rows = rows.map(_labelled(datasets.map_function(stage), packed), datasets.parallel_calls(stage))
        packed = []
    return rows


def _labelled(function: MapFunction, packed: Sequence[Any]) -> Callable[..., Nest]:
    @_plain
    def run(label: Tensor, *row: Tensor) -> Nest:
        parts = list(row)
        for index, spec in enumerate(packed):
            if not spec.shape.is_fully_defined():
                parts[index] = tf.ensure_shape(tf.io.parse_tensor(row[index], spec.dtype), spec.shape)
        return (label, *function(*parts))

    return run


def _checksum(parts: Sequence[Tensor]) -> Tensor:
    def of(values: Tensor) -> Any:
        return tf.bitcast(tf.fingerprint(tf.reshape(values, [1, -1])), tf.int64)[0]

    checksum: Tensor = of(tf.stack(list(map(of, parts))))
    return checksum


def _of_kind(kind: Kind, stages: Sequence[Dataset]) -> list[Dataset]:
    return [stage for stage in stages if datasets.kind_of(stage) is kind]


def _specs(dataset: Dataset) -> list[Any]:
    return list(tf.nest.flatten(dataset.element_spec))


def _is_dense(dataset: Dataset) -> bool:
    return all(isinstance(spec, tf.TensorSpec) and spec.dtype != tf.variant for spec in _specs(dataset))


SPLIT_INPUT = Feature(
    "decoding only each worker's own rows",
    lambda plan: plan.strategy == "multi_worker",
    uses=datasets.FOR_OWN_ROWS,
    required=lambda plan: False,
)
