"""How TensorFlow and Keras behave while one replica's part of a step is traced. Elsewhere, nothing changes.

Each replica weighs its loss by its share of the rows. Gradients of weights come out of the tape already summed over
the replicas, and every replica runs the optimizer, undistributed, on its own copy of the variables. So clipping, loss
scaling, averaging and accumulation see what they would see on one device.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tflaunch.inside.compat import graphs
from tflaunch.inside.compat.protocols import Nest, Optimizer, Tensor
from tflaunch.inside.job import Job
from tflaunch.inside.replicas import collectives, recipe, safety
from tflaunch.inside.replicas.tracing import Loss, Pass, Turn, current_pass
from tflaunch.inside.replicas.whole_batch import MEANS

SEED_STRIDE = 1_000_003
# After the name of a gradient that was computed in float16.
HALF = " half"


def _on_replica(job: Job) -> Pass | None:
    current = current_pass(job)
    return current if current and current.piece else None


def tape_gradient(job: Job, gradient: Callable[..., Nest], tape: object, target: Nest, sources: Nest) -> Nest:
    current = current_pass(job)
    if not current or current.is_within("gradient"):  # A custom gradient may have a tape of its own.
        return gradient(tape, target, sources)
    are_weights = [
        isinstance(each, (current.task.adapter.variable_type, tf.Variable)) for each in tf.nest.flatten(sources)
    ]
    if not current.is_in_own_graph():
        if current.piece and any(are_weights):
            raise ValueError("it takes the weights' gradients inside a tf.function, tf.cond or tf.while_loop")
        return gradient(tape, target, sources)

    targets = [tf.convert_to_tensor(each) for each in tf.nest.flatten(target)]
    weight = current.weight_of(_loss(current, targets, None))
    if current.notes and any(are_weights):
        weight = weight * current.notes.damping
    # Weighed before the backward pass, which may cross to other replicas and may be in half precision.
    given = getattr(gradient, "keywords", {}).get("output_gradients")
    starts = [None] * len(targets) if given is None else tf.nest.flatten(given)
    starts = [
        (tf.ones_like(each) if start is None else start) * tf.cast(weight, each.dtype)
        for each, start in zip(targets, starts)
    ]
    turn = current.turn
    if turn and turn.is_update and all(are_weights):
        gradients = tf.nest.map_structure(lambda _: None, sources)
    else:
        with current.within("gradient"):
            gradients = gradient(tape, targets, sources, output_gradients=starts)
    flat = tf.nest.flatten(gradients)
    of_weights = [each if is_weight else None for each, is_weight in zip(flat, are_weights)]
    if turn:
        of_weights = _in_turn(current, turn, of_weights)
    elif current.piece:
        for each, source in zip(of_weights, tf.nest.flatten(sources)):
            if isinstance(each, tf.Tensor):  # Or the sizes for unpacking would have to be fetched from the GPU.
                each.set_shape(source.shape)
        of_weights = collectives.total_gradients(current.task.group, of_weights)
    if current.notes:  # The update may be inside a tf.cond, where its gradients cannot be read.
        current.notes.add_gradients(of_weights, map(current.task.adapter.storage, tf.nest.flatten(sources)))
    return tf.nest.pack_sequence_as(
        gradients, [own if total is None else total for own, total in zip(flat, of_weights)]
    )


def _in_turn(current: Pass, turn: Turn, own: list[Nest]) -> list[Nest]:
    """A piece leaves its gradients, and the update gets their totals in place of its own."""
    turn.calls += 1
    names = [f"{turn.calls} {place}" for place in range(len(own))]
    if not turn.is_update:
        marked = (name + HALF if collectives.is_cast_from_float16(each) else name for name, each in zip(names, own))
        turn.gradients.update({name: each for name, each in zip(marked, own) if each is not None})
        return own
    totals = [turn.gradients.get(name, turn.gradients.get(name + HALF)) for name in names]
    if current.task.group.replicas > 1:
        # A collective needs to know their device, which a function's arguments do not have.
        totals = [
            each if each is None else tf.nest.map_structure(tf.identity, each, expand_composites=True)
            for each in totals
        ]
        totals = collectives.total_gradients(current.task.group, totals)
    return [
        collectives.overflowing(each) if name + HALF in turn.gradients else each for name, each in zip(names, totals)
    ]


def add_loss(job: Job, add: Callable[[object, Nest], None], layer: Any, losses: Nest) -> None:
    def weighed(loss: Any) -> Nest:
        if not (current and tf.is_tensor(loss) and loss.dtype.is_floating):
            return loss
        weight = current.weight_of(_loss(current, [loss], layer.name))
        # The total loss will be multiplied by the share.
        if not current.piece or weight is current.piece.share:
            return loss
        return loss * tf.cast(weight / current.piece.share, loss.dtype)

    current = current_pass(job)
    is_adjusted = current and current.is_in_own_graph() and not current.is_within("gradient")
    add(layer, tf.nest.map_structure(weighed, losses) if is_adjusted else losses)


def _loss(current: Pass, parts: Sequence[Any], layer: str | None) -> Loss:
    value = sum(tf.reduce_sum(tf.cast(part, tf.float32)) for part in parts) if current.notes else None
    is_scalar = all(part.shape.rank == 0 for part in parts)
    return Loss(value, layer, recipe.MEAN if is_scalar else recipe.SUM)  # type: ignore[arg-type]


def apply(job: Job, run: Callable[..., Nest], optimizer: Optimizer, gradients: Nest, weights: Nest) -> Nest:
    """Keras 3's update. With no weights given, they are those that the optimizer was built for."""
    if not (current := current_pass(job)) or current.is_within("update"):
        return run(optimizer, gradients, weights)
    gradients, weights = list(gradients), None if weights is None else list(weights)
    with _updating(current, optimizer, gradients, weights or [None] * len(gradients)):
        # A check compares the gradients and not the update, and Keras's own code reads no weight after it.
        is_unseen = current.notes and current.piece and not safety.has_own_update(current.task.adapter)
        return None if current.skips_update() or is_unseen else run(optimizer, gradients, weights)


def apply_gradients(job: Job, run: Callable[..., Nest], optimizer: Optimizer, pairs: Nest) -> Nest:
    """Keras 2's update."""
    if not (current := current_pass(job)) or current.is_within("update"):
        return run(optimizer, pairs)
    pairs = list(pairs)
    with _updating(current, optimizer, [pair[0] for pair in pairs], [pair[1] for pair in pairs]):
        return None if current.skips_update() else run(optimizer, pairs)


def _updating(current: Pass, optimizer: Optimizer, gradients: Nest, weights: Nest) -> contextlib.ExitStack:
    if current.notes:
        stored = [weight if weight is None else current.task.adapter.storage(weight) for weight in weights]
        current.notes.updates.append((optimizer, [each for each in stored if each is not None]))
        if current.is_in_own_graph():
            current.notes.add_gradients(gradients, stored)
    stack = contextlib.ExitStack()
    stack.enter_context(current.within("update"))
    stack.enter_context(graphs.without_strategy())
    return stack


def scale_loss(job: Job, scale: Callable[[Tensor], Tensor], loss: Tensor) -> Tensor:
    # Keras 3 gives each replica an equal part of the loss. tflaunch weighs it by the replica's rows instead.
    return loss if _on_replica(job) else scale(loss)


def as_on_one_device(job: Job, call: Callable[[object], Nest], loss: Any) -> Nest:
    """Under a strategy, Keras 2's losses refuse to take a mean."""
    if not (current := _on_replica(job)):
        return call(loss)
    is_called_by_step = not current.is_within("loss") and current.task.adapter.is_built_in(loss)
    # A check would miss this if its rows had none of that class.
    if is_called_by_step and loss.reduction in MEANS and loss.get_config().get("ignore_class") is not None:
        raise ValueError("a loss with ignore_class needs the whole batch, which it gets only through compute_loss")
    with graphs.without_strategy():
        return call(loss)


def pad_ragged(job: Job, to_tensor: Callable[..., Any], ragged: Any, filler: object, name: object, shape: Any) -> Any:
    """Pad to the longest row of the whole batch, as TextVectorization does on one device, and not of the piece."""
    dense, current = to_tensor(ragged, filler, name, shape), _on_replica(job)
    if not (current and current.is_in_own_graph()) or tf.is_tensor(shape) or dense.shape[1:].is_fully_defined():
        return dense
    current.needs_whole_batch("padding to the longest row")
    sizes = tf.shape(dense, out_type=tf.int64)
    longest = tf.reduce_max(collectives.gather(current.task.group, sizes[None, 1:]), axis=0)
    return tf.ensure_shape(to_tensor(ragged, filler, name, tf.concat([sizes[:1], longest], 0)), dense.shape)


def _random_stream(job: Job) -> int:
    """The replicas share one random state, and would otherwise all drop the same units. An update must be the same."""
    current = _on_replica(job)
    if not (current and current.piece) or current.is_within("update"):
        return 0
    return current.piece.replica * SEED_STRIDE % 2**30


def next_seed(job: Job, draw: Callable[[object], Tensor], generator: object) -> Tensor:
    seed, stream = draw(generator), _random_stream(job)
    return seed + [stream, 0] if stream else seed  # noqa: RUF005


def operation_seed(job: Job, get_seed: Callable[[object], tuple[Any, Any]], given: object) -> tuple[Any, Any]:
    first, second = get_seed(given)
    stream = _random_stream(job)
    return (first, second + stream) if stream and second is not None else (first, second)


def generator_key(job: Job, prepare: Callable[..., tuple[Any, Any]], generator: object, shape: object) -> Nest:
    key, counter = prepare(generator, shape)
    stream = _random_stream(job)
    return (tf.bitwise.bitwise_xor(key, tf.constant(stream, key.dtype)) if stream else key), counter
