"""A loss and a metric that are no mean over rows, and a last batch of one row."""

import keras
import tensorflow as tf
from common import fit, network, x, y


class Worst(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="worst")
        self.worst = self.add_weight(name="worst", shape=(), initializer="zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.worst.assign(tf.maximum(self.worst, tf.reduce_max(tf.abs(y_true - y_pred))))

    def result(self):
        return self.worst


def root_mean_square(y_true, y_pred):
    return tf.sqrt(tf.reduce_mean((y_true - y_pred) ** 2))


results = fit(network(), x[:67], y[:67], loss=root_mean_square, compiled={"metrics": [Worst()]}, batch_size=33)
