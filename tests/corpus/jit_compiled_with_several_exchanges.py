"""Batch norm on few rows, two updates and a sparse gradient: the replicas meet many times in one compiled step."""

import keras
import tensorflow as tf
from common import OwnStep, fit, tokens, y
from keras import layers


class TwoUpdates(OwnStep):
    def objective(self, rows, targets):
        return tf.reduce_mean((self.inner(rows, training=True) - targets) ** 2)

    def train_step(self, data):
        super().train_step(data)
        return super().train_step(data)


stack = [layers.Embedding(12, 3), layers.Flatten(), layers.BatchNormalization(), layers.Dense(1)]
model = TwoUpdates(keras.Sequential([keras.Input((5,), dtype="int64"), *stack]))
results = fit(model, tokens, y, compiled={"jit_compile": True}, batch_size=25)
