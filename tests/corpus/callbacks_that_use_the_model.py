"""Callbacks that write weights, train, evaluate, predict, and read through things made before the fit."""

import keras
import tensorflow as tf
from common import fit, network, storage, x, y

model = network()
kernel = storage(model.weights[0])
traced = tf.function(lambda: tf.reduce_sum(model(x[:2])))
traced()
seen = []


class Meddler(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.steps = tf.Variable(0)

    def on_train_batch_end(self, batch, logs=None):
        self.steps.assign_add(1)
        model.weights[1].assign(model.weights[1] * 0.5)
        if batch == 1:
            model.train_on_batch(x[:25], y[:25])

    def on_epoch_end(self, epoch, logs=None):
        kernel.assign(kernel * 0.9)
        seen.extend(
            [
                float(traced()),
                model.predict(x[:2], verbose=0).sum(),
                model.evaluate(x[:25], y[:25], verbose=0),
                int(self.steps),
            ]
        )


results = {**fit(model, batch_size=25, callbacks=[Meddler()]), "seen": seen}
