"""A metric that the model does not list, running minimums that start very high, and a count that starts at zero."""

import keras
import tensorflow as tf
from common import OwnStep, fit

error = keras.metrics.MeanAbsoluteError()
minimums = [tf.Variable(start, trainable=False) for start in (1e9, float("inf"))]


class Model(OwnStep):
    def logs(self, rows, targets):
        error.update_state(targets, self(rows))
        for least in minimums:
            least.assign(tf.minimum(least, 1 + tf.reduce_min(tf.abs(targets))))
        return {"error": error.result(), "outliers": tf.reduce_sum(tf.cast(targets > 100, tf.float32))}


results = {**fit(Model(), batch_size=25), "minimums": [each.numpy() for each in minimums]}
