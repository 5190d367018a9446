"""Tracing a model's step once for each replica, each with its piece of the batch and its copy of the variables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tflaunch.inside.compat import graphs
from tflaunch.inside.compat.autograph import unconverted
from tflaunch.inside.compat.model import ModelAdapter
from tflaunch.inside.compat.protocols import Nest, Tensor
from tflaunch.inside.replicas import tracing, whole_batch
from tflaunch.inside.replicas.group import Task
from tflaunch.inside.replicas.mirrors import Mirrors
from tflaunch.inside.replicas.tracing import Pass


def trace(
    task: Task,
    make_pass: Callable[[int], Pass],
    run: Callable[[Pass, Callable[[], Nest]], Nest],
    replacements: Sequence[Any],
    *,
    for_xla: bool = False,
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
        for exchange in ("merge_call", "all_reduce", "all_gather") if for_xla else ():
            setattr(context, exchange, graphs.tracing_for_xla(None)(getattr(context, exchange)))
        copy_thread_state()
        for losses in adapter.added_losses():
            losses.clear()
        replica = int(tf.get_static_value(context.replica_id_in_sync_group))
        with graphs.tracing_for_xla(group.devices[replica - group.first] if for_xla else None):
            current = make_pass(replica)
            assert current.piece
            with current.entered():
                results[replica] = run(current, functools.partial(step, current.piece.data))

    graphs.replace_captures(graphs.current_graph(), substitute)
    with tracing.replacing([*whole_batch.replacements(task), *replacements]):
        group.strategy.run(unconverted(on_replica))
    return [results[index] for index in sorted(results)]


def _meet(adapter: ModelAdapter, merge_call: Callable[..., Nest], *args: object, **options: object) -> Nest:
    """While a replica waits here, the others are traced with the same layers, and overwrite what those have kept."""
    kept = _kept_tensors(adapter)
    result = merge_call(*args, **options)
    for losses in adapter.added_losses():
        losses.clear()
    for holder, key, tensor in kept:
        if isinstance(holder, list):
            holder.append(tensor)
        else:
            holder[key] = tensor
    return result


def _kept_tensors(adapter: ModelAdapter) -> list[tuple[Any, Any, Any]]:
    """The (list or attributes, key, tensor) that layers keep from a forward pass, for the loss to read."""
    losses = [(added, place, loss) for added in adapter.added_losses() for place, loss in enumerate(added)]
    attributes = (vars(layer) for layer in adapter.layers() if not adapter.is_built_in(layer))
    return losses + [
        (kept, name, value) for kept in attributes for name, value in kept.items() if isinstance(value, tf.Tensor)
    ]
