"""A model's own `train_step`, on the replicas."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from tflaunch.inside.compat.protocols import Nest
from tflaunch.inside.replicas import collectives
from tflaunch.inside.replicas.batches import Piece
from tflaunch.inside.replicas.steps.base import ReplicatedStep


class OwnStep(ReplicatedStep):
    """Runs the user's step on each piece, taking its loss to be a mean over the rows.

    Gradients of weights come out of the tape already averaged over the replicas, so whatever the step does with them
    next, such as clipping, it does alike on all.
    """

    def _step(self, split: bool, data: Nest) -> Nest:
        optimizers = self.adapter.optimizers()
        for optimizer in optimizers:
            vars(optimizer)["apply"] = functools.partial(self._apply, optimizer.apply)
        try:
            logs = self._mirrors.strategy.experimental_local_results(self._run(split, data))[0]
        finally:
            for optimizer in optimizers:
                del vars(optimizer)["apply"]
        with self._mirrors.ordinary():
            return {**logs, **{metric.name: metric.result() for metric in self._changed_metrics if metric.name in logs}}

    def _compute(self, piece: Piece, data: Nest) -> Nest:
        # Replicas cannot meet inside a nested tf.function.
        logs = getattr(self.model.train_step, "python_function", self.model.train_step)(piece.data)
        shares = [tf.cast(value, tf.float32) * piece.share for value in tf.nest.flatten(logs)]
        return tf.nest.pack_sequence_as(logs, collectives.total(shares))

    def _gradient_combiner(self, piece: Piece) -> Callable[[Nest, Nest], Nest]:
        def averaged(gradients: Nest, sources: Nest) -> Nest:
            own, kinds = tf.nest.flatten(gradients), (self.adapter.variable_type, tf.Variable)
            of_weights = [g if isinstance(source, kinds) else None for g, source in zip(own, tf.nest.flatten(sources))]
            means = collectives.total([collectives.scaled(each, piece.share) for each in of_weights])
            return tf.nest.pack_sequence_as(gradients, [g if mean is None else mean for g, mean in zip(own, means)])

        return averaged

    def _apply(
        self, apply: Callable[..., object], grads: Nest, trainable_variables: Sequence[object] | None = None
    ) -> None:
        if not tf.distribute.has_strategy():  # An inner optimizer, called by the outer one.
            apply(grads, trainable_variables)
            return
        if not all(isinstance(variable, self.adapter.variable_type) for variable in trainable_variables or ()):
            raise ValueError("its optimizer is given variables that are not Keras's")
        with self._on_own_copies():
            apply(grads, trainable_variables)
