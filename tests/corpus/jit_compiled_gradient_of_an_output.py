"""A penalty on how one of a model's outputs changes with another, which a compiled forward pass would hide."""

import keras
import tensorflow as tf
from common import OwnStep, fit
from keras import layers


class Model(OwnStep):
    def objective(self, rows, targets):
        with tf.GradientTape() as tape:
            features, predicted = self.inner(rows)
        slope = tape.gradient(predicted, features, unconnected_gradients="zero")
        return tf.reduce_mean((predicted - targets) ** 2) + tf.reduce_mean(slope**2)


inputs = keras.Input((6,))
hidden = layers.Dense(4, "tanh")(inputs)
model = Model(keras.Model(inputs, [hidden, layers.Dense(1)(hidden)]))
results = fit(model, compiled={"jit_compile": True}, batch_size=25)
