"""An own step with a right gradient, and a log that cannot be put together from the pieces'."""

import keras
import tensorflow as tf
from common import outcome, x, y
from keras import layers


class Model(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            errors = self(data[0]) - data[1]
            loss = tf.reduce_mean(errors**2)
        self.optimizer.apply_gradients(zip(tape.gradient(loss, self.trainable_weights), self.trainable_weights))
        return {"spread": tf.math.reduce_std(errors)}


model = Model([keras.Input((6,)), layers.Dense(1)])
model.compile("sgd")
model.fit(x, y, batch_size=25, verbose=0)
results = outcome(model)
