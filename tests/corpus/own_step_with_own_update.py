"""A step in a tf.function that clips and applies its gradients itself, and returns nested logs."""

import keras
import tensorflow as tf
from common import fit, x, y
from keras import layers


class Model(keras.Sequential):
    @tf.function
    def train_step(self, data):
        with tf.GradientTape() as tape:
            predicted = self(data[0])
            loss = self.compute_loss(y=data[1], y_pred=predicted)
        gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, self.trainable_weights), 1.0)
        for weight, gradient in zip(self.trainable_weights, gradients):
            weight.assign_sub(0.1 * gradient)
        self.compute_metrics(*data, predicted, None)
        return {metric.name: metric.result() for metric in self.metrics}


results = fit(Model([keras.Input((6,)), layers.Dense(1)]), x, y, compiled={"metrics": ["mae"]}, batch_size=25)
