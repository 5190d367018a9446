"""Keras's own training and test step, on the replicas."""

from __future__ import annotations

import functools

import tensorflow as tf

from tflaunch.inside.compat.protocols import Metric, Nest, Tensor
from tflaunch.inside.replicas import batches, collectives, safety
from tflaunch.inside.replicas.batches import Piece
from tflaunch.inside.replicas.steps.base import ReplicatedStep


class BuiltInStep(ReplicatedStep):
    """Follows Keras's step line by line. Where the loss or a metric mixes rows, the outputs are gathered first."""

    @functools.cached_property
    def _gathers(self) -> bool:
        return safety.needs_whole_batch(self.adapter)

    def _sees_whole_batch(self, metric: Metric) -> bool:
        adapter = self.adapter
        if not adapter.overrides("compute_loss", "compute_metrics"):
            return self._gathers and any(metric is each for each in adapter.metrics_fed_by_compile())
        # A layer's call sees one piece, and the loss's tracker is weighed by the piece's rows.
        others = [adapter.loss_tracker(), *(each for layer in adapter.layers()[1:] for each in layer.metrics)]
        return all(metric is not other for other in others)

    def _step(self, split: bool, data: Nest) -> Nest:
        self._run(split, data)
        with self._mirrors.ordinary():
            return self.model.get_metrics_result()

    def _compute(self, piece: Piece, data: Nest) -> Nest:
        model, adapter = self.model, self.adapter
        x, y, sample_weight = adapter.keras.utils.unpack_x_y_sample_weight(piece.data)
        with tf.GradientTape(watch_accessed_variables=self.training) as tape:
            y_pred = adapter.forward(x, self.training)
            if self._gathers and piece.split:
                y_pred = collectives.gather_outputs(adapter, y_pred, piece, batches.traced_rows(data))
                x, y, sample_weight = self._whole_data(piece, data)
            loss = adapter.compute_loss(x, y, y_pred, sample_weight, self.training)
            if piece.split and not self._gathers:
                loss = self._weighed_by_mask(loss, y_pred, piece)
            adapter.track_loss(loss, piece.rows)
            objective = loss * tf.cast(piece.share, loss.dtype)
            if self.training and model.optimizer is not None:
                objective = model.optimizer.scale_loss(objective)
        if self.training and (weights := model.trainable_weights):
            gradients = collectives.total_gradients(tape.gradient(objective, weights))
            with self._on_own_copies():
                model.optimizer.apply_gradients(zip(gradients, weights))
        model.compute_metrics(x, y, y_pred, sample_weight=sample_weight)
        return {}  # The logs are read from the metrics, once those are merged.

    def _whole_data(self, piece: Piece, data: Nest) -> Nest:
        unpack = self.adapter.keras.utils.unpack_x_y_sample_weight
        if not self.job.plan.peers:
            return unpack(data)
        # Another worker's copy of the batch may be augmented differently, so its targets must come from it.
        x, *rest = unpack(piece.data)
        reads_x = self.adapter.overrides("compute_loss", "compute_metrics")
        return (collectives.gather(x) if reads_x else x, *collectives.gather(rest))

    def _weighed_by_mask(self, loss: Tensor, y_pred: Nest, piece: Piece) -> Nest:
        """A masked loss is a mean over the positions that count, which the pieces have in different numbers."""
        masks = [self.adapter.mask_of(output) for output in tf.nest.flatten(y_pred)]
        if not self.adapter.compiled_losses() or all(mask is None for mask in masks):
            return loss
        if len(masks) > 1:
            raise ValueError("one of the model's several outputs is masked")
        counted = tf.reduce_sum(tf.cast(masks[0], tf.float32))
        factor = tf.math.divide_no_nan(counted, collectives.total([counted])[0]) / piece.share
        added = self.adapter.added_loss()
        return (loss - added) * tf.cast(factor, loss.dtype) + added
