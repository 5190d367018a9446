"""A model with its own step and two optimizers."""

import keras
import tensorflow as tf
from common import network, outcome, x
from keras import layers


class Pair(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = network(outputs=2), keras.Sequential([keras.Input((2,)), layers.Dense(6)])
        self.optimizers = [keras.optimizers.Adam(0.01), keras.optimizers.SGD(0.1, clipnorm=0.1)]
        self.error = keras.metrics.Mean(name="error")

    def train_step(self, rows):
        for part, optimizer in zip([self.encoder, self.decoder], self.optimizers):
            with tf.GradientTape() as tape:
                error = tf.reduce_mean((self.decoder(self.encoder(rows)) - rows) ** 2)
            optimizer.apply_gradients(zip(tape.gradient(error, part.trainable_weights), part.trainable_weights))
        self.error.update_state(error, sample_weight=tf.shape(rows)[0])
        return {"error": self.error.result(), "last": error}


model = Pair()
model.compile()
results = outcome(model, model.fit(x, batch_size=25, epochs=2, verbose=0))
