"""Penalties that are a mean, a sum and a mean divided by the batch size, with a metric that needs the whole batch."""

import keras
import tensorflow as tf
from common import fit, network
from keras import layers


class Penalty(layers.Layer):
    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce

    def call(self, inputs):
        self.add_loss(0.05 * self.reduce(inputs**2))
        return inputs


def largest_error(true, predicted):
    return tf.reduce_max(tf.abs(true - predicted))


summed = layers.Dense(4, activity_regularizer=keras.regularizers.L2(0.01))
averaged = layers.Dense(4, activity_regularizer=lambda outputs: tf.reduce_mean(outputs**2))
model = network(Penalty(tf.reduce_mean), summed, averaged, Penalty(tf.reduce_sum))
results = fit(model, compiled={"metrics": [largest_error]}, batch_size=25)
