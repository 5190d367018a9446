"""An own step that compares every row with every other."""

import keras
import tensorflow as tf
from common import outcome, x
from keras import layers


class Model(keras.Sequential):
    def train_step(self, rows):
        with tf.GradientTape() as tape:
            similarities = tf.matmul(self(rows), self(rows + 0.1), transpose_b=True)
            loss = -tf.reduce_mean(tf.linalg.diag_part(tf.nn.log_softmax(similarities)))
        self.optimizer.apply_gradients(zip(tape.gradient(loss, self.trainable_weights), self.trainable_weights))
        return {"contrast": loss}


model = Model([keras.Input((6,)), layers.Dense(3)])
model.compile("adam")
results = outcome(model, model.fit(x, batch_size=25, epochs=2, verbose=0))
