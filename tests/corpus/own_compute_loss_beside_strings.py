"""An own `compute_loss` that is given an input with strings, which it does not use."""

import keras
import tensorflow as tf
from common import fit, network, x, y


class Model(keras.Model):
    def __init__(self):
        super().__init__()
        self.inner = network()

    def call(self, rows):
        return self.inner(rows["features"])

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return tf.reduce_mean(tf.abs(y - y_pred))


dataset = tf.data.Dataset.from_tensor_slices(({"features": x, "id": list(map(str, range(75)))}, y)).batch(25)
results = fit(Model(), dataset)
