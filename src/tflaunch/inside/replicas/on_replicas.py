"""Tracing a model's step once for each replica, each with its piece of the batch and its copy of the variables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tflaunch.inside.compat import graphs
from tflaunch.inside.compat.model import ModelAdapter
from tflaunch.inside.compat.protocols import Metric, Nest, Tensor
from tflaunch.inside.replicas import batches, tracing, whole_batch, xla
from tflaunch.inside.replicas.batches import Piece
from tflaunch.inside.replicas.group import Task
from tflaunch.inside.replicas.mirrors import Mirrors
from tflaunch.inside.replicas.tracing import Pass


class MetricResults:
    """Tells which logs are a metric's result. Those are computed again once the metric's state has been merged."""

    def __init__(self, adapter: ModelAdapter) -> None:
        self._origins: dict[int, tuple[object, Callable[[], Nest], int]] = {}
        metrics = {id(each): each for each in adapter.model.metrics}.values()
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


def trace(
    task: Task,
    data: Nest,
    make_pass: Callable[[Piece], Pass],
    run: Callable[[Pass, Callable[[], Nest]], Nest],
    replacements: Sequence[Any],
) -> list[Nest]:
    """What `run(a replica's pass, its step)` returns on each of this process's replicas."""
    job, adapter, mode, group = task
    mirrors, step, copy_thread_state = job.state(Mirrors), adapter.step(mode), adapter.thread_state()
    results: dict[int, Nest] = {}

    def substitute(tensor: Tensor) -> Tensor | None:
        current = tracing.current_pass(job)
        return mirrors.handle_on(current.piece.replica - group.first, tensor) if current and current.piece else None

    def on_replica() -> None:
        context = tf.distribute.get_replica_context()
        context.merge_call = functools.partial(_meet, adapter, context.merge_call)
        copy_thread_state()
        for losses in adapter.added_losses():
            losses.clear()
        piece = batches.piece_of(data, int(tf.get_static_value(context.replica_id_in_sync_group)), group.replicas)
        current = make_pass(piece)
        with current.entered():
            results[piece.replica] = run(current, functools.partial(step, piece.data))

    graphs.replace_captures(graphs.current_graph(), substitute)
    with tracing.replacing([*whole_batch.replacements(task), *replacements]):
        group.strategy.run(graphs.unconverted(on_replica))
    return [results[index] for index in sorted(results)]


def _meet(adapter: ModelAdapter, merge_call: Callable[..., Nest], *args: object, **options: object) -> Nest:
    """While a replica waits here, the others are traced with the same layers, and overwrite what those have kept."""
    kept = xla.kept_tensors(adapter)
    result = merge_call(*args, **options)
    for losses in adapter.added_losses():
        losses.clear()
    for holder, key, tensor in kept:
        if isinstance(holder, list):
            holder.append(tensor)
        else:
            holder[key] = tensor
    return result


def leaf_metrics(metrics: Sequence[Metric]) -> list[Metric]:
    """Keras 3 wraps the compiled metrics in one."""
    return [leaf for each in metrics for leaf in leaf_metrics(getattr(each, "metrics", None) or []) or [each]]
