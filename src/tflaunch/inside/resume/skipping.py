"""Skipping a tf.data pipeline's batches without decoding them.

The pipeline is rebuilt with its maps behind the skip. It shares the original's shuffles, so an iterator over it takes
the place of one over the original, and every later epoch has the order that it would have had.
"""

from __future__ import annotations

from typing import Any, Callable

import tensorflow as tf

from tflaunch.inside.cluster import map_functions, own_rows
from tflaunch.inside.compat import datasets
from tflaunch.inside.compat.datasets import Dataset, Kind
from tflaunch.inside.compat.protocols import DatasetIterator, Nest

Skip = Callable[[int], Dataset]


def way_to_skip(dataset: Dataset) -> Skip | None:
    """None if no map can be left out, as when its result is random or depends on the rows before."""
    if any(target.probe(called=True) for target in datasets.FOR_OWN_ROWS):
        return None
    try:
        return own_rows.OwnRows(dataset, own_rows.Share(rank=0, workers=1, replicas=1)).skipping
    except (ValueError, tf.errors.OpError):
        pass
    kind = datasets.kind_of(dataset)
    if (
        kind is Kind.MAP
        and datasets.keeps_order(dataset)
        and not map_functions.why_every_row_is_needed(dataset, dataset)
    ):
        source = datasets.input_of(dataset)
        if all(
            isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten([source.element_spec, dataset.element_spec])
        ):
            skip = way_to_skip(source) or source.skip
            return lambda count: skip(count).map(_again(dataset), datasets.parallel_calls(dataset))
    if kind in (Kind.PREFETCH, Kind.OPTIONS) and (inner := way_to_skip(datasets.input_of(dataset))):
        return lambda count: inner(count).prefetch(tf.data.AUTOTUNE).with_options(dataset.options())
    return None


def with_iterators_from(make: Callable[[], DatasetIterator], dataset: Dataset) -> Dataset:
    """The same dataset, except that `iter` on it calls `make`."""
    copy = dataset.with_options(tf.data.Options())
    copy.__class__ = type(type(copy).__name__, (type(copy),), {"__iter__": lambda _: make()})
    return copy


def _again(stage: Dataset) -> Any:
    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def run(*element: Nest) -> Nest:
        return tf.nest.pack_sequence_as(stage.element_spec, datasets.map_function(stage)(*tf.nest.flatten(element)))

    return run
