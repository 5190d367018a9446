"""The metrics that a step may update, and which of its logs are their results."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence

import tensorflow as tf

from tflaunch.inside.compat import graphs
from tflaunch.inside.compat.protocols import Metric, Nest
from tflaunch.inside.job import Job
from tflaunch.inside.replicas.group import Task


class _Made:
    """Every live metric, as a step may use one that its model does not list."""

    def __init__(self) -> None:
        self.by_id: weakref.WeakValueDictionary[int, Metric] = weakref.WeakValueDictionary()


def note_new(job: Job, initialize: Callable[[Metric], None], metric: Metric) -> None:
    initialize(metric)
    job.state(_Made).by_id[id(metric)] = metric


class MetricResults:
    """Tells which logs are a metric's result. Those are computed again once the metric's state has been merged."""

    def __init__(self, task: Task) -> None:
        self._origins: dict[int, tuple[object, Callable[[], Nest], int]] = {}
        metrics = {**task.job.state(_Made).by_id, **{id(each): each for each in task.adapter.model.metrics}}.values()
        self.replacements = [(each, "result", functools.partial(self._noted, each.result)) for each in metrics]

    def _noted(self, result: Callable[[], Nest]) -> Nest:
        with graphs.without_strategy():  # Else Keras 2 reads the first replica's state.
            values = result()
        self._origins.update({id(each): (each, result, place) for place, each in enumerate(tf.nest.flatten(values))})
        return values

    def has(self, log: object) -> bool:
        return id(log) in self._origins

    def recomputed(self, logs: Sequence[object]) -> list[object]:
        """These logs, with each result as its metric now has it."""
        compute = functools.lru_cache(maxsize=None)(lambda result: tf.nest.flatten(result()))
        origins = [self._origins.get(id(log)) for log in logs]
        with graphs.without_strategy():
            return [compute(origin[1])[origin[2]] if origin else log for log, origin in zip(logs, origins)]


def leaf_metrics(metrics: Sequence[Metric]) -> list[Metric]:
    """Keras 3 wraps the compiled metrics in one."""
    return [leaf for each in metrics for leaf in leaf_metrics(getattr(each, "metrics", None) or []) or [each]]
