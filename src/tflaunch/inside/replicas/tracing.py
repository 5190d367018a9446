"""Tracing a step as Keras would, and what is known in the thread that traces one replica's part of it."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tflaunch.inside.compat import graphs
from tflaunch.inside.compat.autograph import unconverted
from tflaunch.inside.compat.model import Mode, ModelAdapter
from tflaunch.inside.compat.protocols import Graph, Nest, Optimizer, Storage, Tensor
from tflaunch.inside.job import Job
from tflaunch.inside.replicas.batches import Batch, Piece
from tflaunch.inside.replicas.group import Task


class TracedStep:
    """A tf.function of one batch, made as Keras makes its steps: without AutoGraph, and for the same shapes."""

    def __init__(self, step: Callable[..., Nest], jit_compile: bool | None = None, *, relaxes: bool = True) -> None:
        # TensorFlow warns of too much tracing by code object, which every model's step shares. A partial counts alone.
        function = functools.partial(tf.autograph.experimental.do_not_convert(lambda *given: step(*given)))
        self._function = tf.function(function, autograph=False, reduce_retracing=relaxes, jit_compile=jit_compile)
        self._latest: tuple[Nest, Any] = (None, None)

    def __call__(self, batch: Batch) -> Nest:
        return (self._function if batch.spec is None else self.concrete(batch))(batch.data)

    def concrete(self, batch: Batch, *more: object) -> Any:
        if batch.spec is None:
            return self._function.get_concrete_function(batch.data, *more)
        if batch.spec != self._latest[0]:
            self._latest = batch.spec, self._function.get_concrete_function(shapes_for(batch), *more)
        return self._latest[1]


def shapes_for(batch: Batch) -> Nest:
    """What Keras would trace its step for."""
    if batch.spec is None:
        return batch.data
    return tf.nest.map_structure(lambda part, spec: None if part is None else spec, batch.data, batch.spec)


def one_device_graph(adapter: ModelAdapter, mode: Mode, batch: Batch) -> Graph:
    """The graph of Keras's own step, traced and not run. This builds the model and optimizer just as `fit` would."""
    graph: Graph = TracedStep(adapter.step(mode)).concrete(batch).graph
    return graph


class Loss(NamedTuple):
    """What was given to `add_loss` by the layer of this name or, with no name, to a tape's `gradient`."""

    value: Tensor
    layer: str | None
    usual_power: int


class Notes:
    """What a check wants to know of a pass. `damping` multiplies the weights' gradients, to keep them finite."""

    def __init__(self, damping: Tensor) -> None:
        self.damping = damping
        self.losses: list[Loss] = []
        self.gradients: list[tuple[Nest, Storage | None]] = []
        # The optimizers that ran, with the weights that each was given.
        self.updates: list[tuple[Optimizer, list[Storage]]] = []
        self.computes_loss = False

    def add_gradients(self, gradients: Iterable[Nest], weights: Iterable[Storage | None]) -> None:
        known = {id(gradient) for gradient, _ in self.gradients}
        self.gradients += [pair for pair in zip(gradients, weights) if pair[0] is not None and id(pair[0]) not in known]


class NeedsWholeBatch(ValueError):
    pass


class Turn:
    """For a batch that runs in pieces. A piece leaves its gradients here, and the update gets their `totals`."""

    def __init__(self, totals: dict[str, Nest] | None = None) -> None:
        self.is_update = totals is not None
        # By the call of a tape's `gradient`, and the weight's place in it.
        self.gradients = dict(totals or {})
        # How many operations a piece's graph had when it came to the update that it leaves out.
        self.update_at: int | None = None
        self.calls = 0


class Pass:
    """One device's or one replica's way through a step, while that is traced. One device has no `piece`."""

    def __init__(
        self,
        task: Task,
        piece: Piece | None,
        powers: Any,
        *,
        gathers: bool = False,
        synchronizes: bool = False,
        notes: Notes | None = None,
        turn: Turn | None = None,
    ) -> None:
        self.turn = turn
        self.task = task
        self.piece = piece
        self.gathers = gathers
        self.notes = notes
        self.gathered: dict[int, tuple[Tensor, Nest]] = {}
        # Whether batch norm is to use the whole batch's statistics, and whether some layer has used the piece's.
        self.synchronizes = synchronizes
        self.has_own_statistics = False
        # By the id of a moving variance: the factor that makes this batch's variance unbiased.
        self.corrections: dict[int, Tensor] = {}
        self._graph = graphs.current_graph()
        self._powers = powers
        self._losses = 0
        self._within: set[str] = set()

    def is_in_own_graph(self) -> bool:
        """False in the script's own tf.function or tf.cond, where replicas cannot meet and whose trace may be kept."""
        return self._graph is graphs.current_graph()

    def needs_whole_batch(self, what: str) -> None:
        """Replicas can show each other their rows, but a piece has ended before the next one starts."""
        if self.turn:
            raise NeedsWholeBatch(f"{what} needs the whole batch at once")

    def skips_update(self) -> bool:
        if not (self.turn and not self.turn.is_update and self.is_in_own_graph()):
            return False
        self.turn.update_at = self.turn.update_at or len(self._graph.get_operations())
        return True

    def weight_of(self, loss: Loss) -> Any:
        """What this replica's value of the next loss counts for, in the whole batch's."""
        number, self._losses = self._losses, self._losses + 1
        if self.notes:
            self.notes.losses.append(loss)
        if self.piece is None:
            return 1.0
        power = self._powers[number]
        return self.piece.share if isinstance(power, int) and power == 1 else self.piece.share**power

    def is_within(self, part: str) -> bool:
        return part in self._within

    @contextlib.contextmanager
    def within(self, part: str) -> Iterator[None]:
        self._within.add(part)
        try:
            yield
        finally:
            self._within.discard(part)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        thread = self.task.job.state(_Thread)
        thread.current = self
        try:
            yield
        finally:
            thread.current = None


class _Thread(threading.local):
    current: Pass | None = None


def current_pass(job: Job) -> Pass | None:
    return job.state(_Thread).current


@contextlib.contextmanager
def replacing(replacements: list[tuple[object, str, Callable[..., Nest]]]) -> Iterator[None]:
    """Give each (object, name, function) that function as a method, without Keras tracking it."""
    before = [(vars(owner), name, vars(owner).get(name)) for owner, name, _ in replacements]
    for owner, name, function in replacements:
        vars(owner)[name] = unconverted(function)
    try:
        yield
    finally:
        for attributes, name, earlier in before:
            attributes.pop(name, None)
            if earlier is not None:
                attributes[name] = earlier
