"""XLA around a replica's forward pass, and so around its backward pass. The replicas meet outside of both."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tflaunch.inside.compat import graphs
from tflaunch.inside.compat.model import Mode, ModelAdapter
from tflaunch.inside.compat.protocols import Nest
from tflaunch.inside.replicas.group import Task
from tflaunch.inside.replicas.outputs import Output
from tflaunch.inside.replicas.tracing import current_pass


def replacements(task: Task, used: list[object]) -> list[tuple[object, str, Callable[..., Nest]]]:
    """A compiled `call` for the model and for each model within it. Those that the step calls are put in `used`."""
    models: list[Any] = [each for each in task.adapter.layers() if isinstance(each, task.adapter.keras.Model)]
    calls = [(each, task.adapter.as_keras_calls(each.call)) for each in models]
    return [(model, "call", functools.partial(_compiled, task, call, used)) for model, call in calls]


def kept_tensors(adapter: ModelAdapter) -> list[tuple[Any, Any, Any]]:
    """The (list or attributes, key, tensor) that layers keep from a forward pass, for the loss to read."""
    losses = [(added, place, loss) for added in adapter.added_losses() for place, loss in enumerate(added)]
    attributes = (vars(layer) for layer in adapter.layers() if not adapter.is_built_in(layer))
    return losses + [
        (kept, name, value) for kept in attributes for name, value in kept.items() if isinstance(value, tf.Tensor)
    ]


def _compiled(task: Task, call: Callable[..., Nest], used: list[object], *args: Nest, **options: Nest) -> Nest:
    current = current_pass(task.job)
    if not current or current.graphs != [graphs.current_graph()] or current.is_within("gradient"):
        return call(*args, **options)
    found: dict[str, Any] = {}

    def forward() -> Nest:
        assert current
        graph = graphs.current_graph()
        current.graphs.append(graph)
        try:
            found["result"] = call(*args, **options)
        finally:
            current.graphs.pop()
        if task.mode is Mode.TRAIN and any("While" in operation.type for operation in graph.get_operations()):
            raise ValueError(
                "XLA cannot keep a loop's state, as an RNN has, from the forward pass to the backward pass"
            )
        found["outputs"] = [Output(task.adapter, each) for each in tf.nest.flatten(found["result"])]
        found["kept"] = [each for each in kept_tensors(task.adapter) if getattr(each[2], "graph", None) is graph]
        return [each.parts for each in found["outputs"]], [tensor for _, _, tensor in found["kept"]]

    # The inputs are captured and not passed, so that they keep their masks.
    parts, kept = tf.function(functools.partial(forward), autograph=False, jit_compile=True)()
    for (holder, key, _), tensor in zip(found["kept"], kept):
        holder[key] = tensor
    used.append(call)
    outputs = [each.made_of(its) for each, its in zip(found["outputs"], parts)]
    if len(returned := [*outputs, *kept]) > 1:
        current.compiled_outputs.update({id(each): each for each in returned})
    return tf.nest.pack_sequence_as(found["result"], outputs)
