"""A summed loss whose update is skipped unless the gradients are finite."""

import keras
import tensorflow as tf
from common import OwnStep, fit


class Model(OwnStep):
    def objective(self, rows, targets):
        return tf.reduce_sum((self(rows) - targets) ** 2)

    def update(self, gradients):
        def apply():
            OwnStep.update(self, gradients)
            return True

        tf.cond(tf.math.is_finite(tf.linalg.global_norm(gradients)), apply, lambda: False)


model, optimizer = Model(), keras.optimizers.SGD(0.001)
results = fit(model, optimizer=optimizer, batch_size=25)
