"""Tracing a step as Keras would, and how Keras behaves in a thread that traces one replica's part of it."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tflaunch.inside.compat.model import Mode, ModelAdapter
from tflaunch.inside.compat.protocols import Graph, Nest, Tensor
from tflaunch.inside.job import Job
from tflaunch.inside.replicas.batches import Batch

SEED_STRIDE = 1_000_003


class TracedStep:
    """A tf.function of one batch, made as Keras makes its steps: without AutoGraph, and for the same shapes."""

    def __init__(self, step: Callable[[Nest], Nest], jit_compile: bool | None = None) -> None:
        # TensorFlow warns of too much tracing by code object, which every model's step shares. A partial counts alone.
        function = functools.partial(tf.autograph.experimental.do_not_convert(lambda data: step(data)))
        self._function = tf.function(function, autograph=False, reduce_retracing=True, jit_compile=jit_compile)
        self._latest: tuple[Nest, Any] = (None, None)

    def __call__(self, batch: Batch) -> Nest:
        return (self._function if batch.spec is None else self.concrete(batch))(batch.data)

    def concrete(self, batch: Batch) -> Any:
        if batch.spec is None:
            return self._function.get_concrete_function(batch.data)
        if batch.spec != self._latest[0]:
            shapes = tf.nest.map_structure(lambda part, spec: None if part is None else spec, batch.data, batch.spec)
            self._latest = batch.spec, self._function.get_concrete_function(shapes)
        return self._latest[1]


def one_device_graph(adapter: ModelAdapter, mode: Mode, batch: Batch) -> Graph:
    """The graph of Keras's own step, traced and not run. This builds the model and optimizer just as `fit` would."""
    graph: Graph = TracedStep(adapter.step(mode)).concrete(batch).graph
    return graph


class _Thread(threading.local):
    # None outside a replica's part of tflaunch's step.
    random_stream: int | None = None
    combine_gradients: Callable[[Nest, Nest], Nest] | None = None


@contextlib.contextmanager
def on_replica(job: Job, random_stream: int, combine_gradients: Callable[[Nest, Nest], Nest] | None) -> Iterator[None]:
    """Within this, a tape returns `combine_gradients(gradients, sources)`, if that is given."""
    thread = job.state(_Thread)
    thread.random_stream, thread.combine_gradients = random_stream, combine_gradients
    try:
        yield
    finally:
        thread.random_stream = thread.combine_gradients = None


def tape_gradient(job: Job, gradient: Callable[..., Nest], tape: object, target: Nest, sources: Nest) -> Nest:
    gradients, combine = gradient(tape, target, sources), job.state(_Thread).combine_gradients
    return combine(gradients, sources) if combine else gradients


def scale_loss(job: Job, scale: Callable[[Tensor], Tensor], loss: Tensor) -> Tensor:
    # Keras gives each replica an equal part of the loss. tflaunch weighs it by the replica's rows instead.
    return scale(loss) if job.state(_Thread).random_stream is None else loss


def next_seed(job: Job, draw: Callable[[object], Tensor], generator: object) -> Tensor:
    # The replicas share one random state, and would otherwise all drop the same units.
    seed, stream = draw(generator), job.state(_Thread).random_stream
    return seed + [stream * SEED_STRIDE % 2**30, 0] if stream else seed  # noqa: RUF005
