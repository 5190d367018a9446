"""Back on one device, TensorFlow's seeded noise is what it would have been without a check."""

import tensorflow as tf
from common import fit, named, network
from keras import layers


class Noisy(layers.Layer):
    def call(self, rows):
        return rows - tf.reduce_mean(rows, 0) + tf.random.normal(tf.shape(rows))


results = {**fit(network(Noisy(), layers.Dropout(0.3))), **named("next", fit(network(), batch_size=1, epochs=1))}
