"""A small model drawn from SEED: its layers, masks, weights, losses, regularizers, optimizer and batches."""

import random

import keras
import numpy as np
import tensorflow as tf
from common import fit, padded, x
from keras import layers

draw = random.Random(globals()["SEED"])
pick, losses, optimizers = draw.choice, keras.losses, keras.optimizers


class Penalty(layers.Layer):
    def __init__(self):
        super().__init__()
        self.reduce, self.supports_masking = pick([tf.reduce_mean, tf.reduce_sum]), True

    def call(self, inputs):
        self.add_loss(0.003 * self.reduce(inputs**2))
        return inputs


class OwnStep(keras.Model):
    def train_step(self, data):
        inputs, targets, weights = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            loss = self.compute_loss(inputs, targets, self(inputs, training=True), weights)
        self.optimizer.apply_gradients(zip(tape.gradient(loss, self.trainable_weights), self.trainable_weights))
        return {"last": loss}


def dense(width=None, activation="tanh"):
    penalties = [keras.regularizers.L2(0.003), lambda values: 0.1 * tf.reduce_mean(tf.abs(values))]
    kinds = [kind for kind in ("kernel", "bias", "activity") if draw.random() < 0.2]
    return layers.Dense(
        width or draw.randint(2, 6), activation, **{f"{kind}_regularizer": pick(penalties) for kind in kinds}
    )


def any_layer():
    if draw.random() < 0.03:
        return layers.Lambda(lambda rows: rows / (1 + tf.reduce_max(tf.abs(rows))))
    synchronized = {"synchronized": True} if keras.__version__ >= "3" else {"trainable": False}
    others = [layers.LayerNormalization, Penalty, lambda: layers.BatchNormalization(**synchronized)]
    return pick([dense, dense, *others])()


def sequence_layer():
    attention = layers.MultiHeadAttention(2, 2)
    recurrent = [layers.SimpleRNN(3, return_sequences=True), layers.GRU(3, return_sequences=True)]
    return pick([*recurrent, dense(), lambda rows: attention(rows, rows)])


def head(hidden):
    """An output, its targets and its loss."""
    shape, values = (75, *hidden.shape[1:-1]), np.random.default_rng(draw.randrange(1000))
    reduction = pick(["sum_over_batch_size"] * 3 + ["sum"])
    kind = pick(["number", "class", "flags"])
    if kind == "number":
        own = [lambda true, predicted: tf.sqrt(tf.reduce_mean((true - predicted) ** 2))]
        loss = pick([losses.MeanSquaredError(reduction=reduction), losses.Huber(reduction=reduction), *own])
        return dense(2, None)(hidden), values.normal(size=(*shape, 2)).astype("float32"), loss
    if kind == "class":
        loss = losses.SparseCategoricalCrossentropy(reduction=reduction, ignore_class=pick([None, None, 0]))
        return dense(3, "softmax")(hidden), values.integers(3, size=shape), loss
    loss = losses.BinaryCrossentropy(reduction=reduction, label_smoothing=pick([0.0, 0.1]))
    return dense(2, "sigmoid")(hidden), values.integers(2, size=(*shape, 2)).astype("float32"), loss


if has_tokens := draw.random() < 0.5:
    inputs = keras.Input((5,), dtype="int32")
    hidden = sequence_layer()(layers.Embedding(12, 4, mask_zero=draw.random() < 0.7)(inputs))
else:
    hidden = inputs = keras.Input((6,))
for _ in range(draw.randint(1, 3)):
    hidden = any_layer()(hidden)
if has_tokens and draw.random() < 0.5:
    hidden = layers.GlobalAveragePooling1D()(hidden)
outputs, targets, loss = map(list, zip(*(head(hidden) for _ in range(pick([1, 1, 2])))))
weights = [np.abs(x[:, number]) if len(each.shape) == 2 else np.abs(x[:, :5]) for number, each in enumerate(outputs)]
if len(outputs) == 1:
    (outputs,), (targets,), (loss,), (weights,) = outputs, targets, loss, weights

# Adam's usual epsilon turns the rounding of a gradient that is really zero into a whole step, on one device too.
optimizer = pick(
    [optimizers.SGD(0.003, momentum=0.9), optimizers.Adam(0.01, epsilon=0.01), optimizers.SGD(0.05, clipnorm=0.5)]
)
data = padded if has_tokens else x
results = fit(
    pick([keras.Model] * 3 + [OwnStep])(inputs, outputs),
    data,
    targets,
    optimizer=optimizer,
    loss=loss,
    compiled={"steps_per_execution": pick([1, 1, 2])},
    sample_weight=pick([None, weights]),
    batch_size=pick([13, 19, 32, 37]),
    validation_data=pick([None, (data, targets)]),
)
