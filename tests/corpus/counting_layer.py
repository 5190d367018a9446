"""A layer that counts the rows it has seen."""

import tensorflow as tf
from common import fit, network
from keras import layers


class Counter(layers.Layer):
    def build(self, shape):
        self.rows = self.add_weight(shape=(), initializer="zeros", trainable=False, name="rows")

    def call(self, inputs):
        self.rows.assign_add(tf.cast(tf.shape(inputs)[0], tf.float32))
        return inputs


results = fit(network(Counter()), batch_size=25)
