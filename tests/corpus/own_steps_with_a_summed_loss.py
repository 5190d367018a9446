"""Own training and test steps whose loss is a sum, with running state of several kinds."""

import keras
import tensorflow as tf
from common import network, outcome, x, y

steps, worst = tf.Variable(0), tf.Variable(0.0)


class Model(keras.Model):
    def __init__(self):
        super().__init__()
        self.network = network()
        self.tracker, self.error = keras.metrics.Mean(name="tracker"), keras.metrics.Mean(name="error")

    def train_step(self, data):
        with tf.GradientTape() as tape:
            errors = (self.network(data[0]) - data[1]) ** 2
            loss = tf.reduce_sum(errors)
        self.optimizer.apply_gradients(zip(tape.gradient(loss, self.trainable_weights), self.trainable_weights))
        steps.assign_add(1)
        worst.assign(tf.maximum(worst, tf.reduce_max(errors)))
        self.tracker.update_state(loss)
        return {"under_another_name": self.tracker.result(), "last": loss, "largest": tf.reduce_max(errors)}

    def test_step(self, data):
        self.error.update_state(tf.reduce_mean(tf.abs(self.network(data[0]) - data[1])))
        return {"error": self.error.result()}


model = Model()
model.compile(keras.optimizers.SGD(0.002))
history = model.fit(x, y, epochs=2, validation_data=(x[:43], y[:43]), verbose=0)
results = {**outcome(model, history), "steps": steps.numpy(), "worst": worst.numpy()}
