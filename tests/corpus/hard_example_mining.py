"""A loss that mixes rows only in a batch of more than eight."""

import tensorflow as tf
from common import OwnStep, fit


class Model(OwnStep):
    def objective(self, rows, targets):
        losses = tf.reshape((self(rows) - targets) ** 2, [-1])
        return tf.reduce_mean(tf.math.top_k(losses, tf.minimum(8, tf.size(losses))).values)


results = fit(Model(), batch_size=25)
