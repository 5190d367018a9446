"""Trains one of three models, and prints its losses, its speed and its peak memory: train_one.py MODEL STEPS."""

import json
import os
import statistics
import sys
import time

import keras
import numpy as np
import tensorflow as tf
from keras import layers

ROWS = 128
# The simulated driver has no cuDNN, and computes no indices for a sparse gradient.
SIMULATED = "FAKEGPU_HOST" in os.environ


def convolutional():
    x = images = keras.Input((64, 64, 3))
    for width in (64, 64, 128, 128, 256, 256):
        layer = layers.Dense(width) if SIMULATED else layers.Conv2D(width, 3, padding="same")
        x = layers.ReLU()(layers.GroupNormalization(8)(layer(x)))
    model = keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))
    return model, draws.normal(size=(ROWS, 64, 64, 3)).astype("float32")


def transformer():
    tokens = keras.Input((256,), dtype="int32")
    x = layers.Embedding(1000, 256, trainable=not SIMULATED)(tokens)
    for _ in range(4):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 64)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(256)(layers.Dense(1024, "gelu")(x)))
    model = keras.Model(tokens, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))
    return model, draws.integers(0, 1000, (ROWS, 256), "int32")


class Subclassed(keras.Model):
    """Its own code gets the larger check, and its many ReLUs turn TF32's rounding into flipped units."""

    def __init__(self):
        super().__init__()
        self.stack = [*(layers.Dense(256, "relu") for _ in range(4)), layers.Dense(10)]

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


def subclassed():
    return Subclassed(), draws.normal(size=(ROWS, 64)).astype("float32")


keras.utils.set_random_seed(0)
draws = np.random.default_rng(0)
model, rows = {each.__name__: each for each in (convolutional, transformer, subclassed)}[sys.argv[1]]()
model.compile(keras.optimizers.SGD(0.01), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
with tf.device("CPU"):
    batches = tf.data.Dataset.from_tensors((rows, draws.integers(0, 10, ROWS))).repeat(int(sys.argv[2]))
ends = []
clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: ends.append(time.perf_counter()))
losses = model.fit(batches, epochs=4, shuffle=False, verbose=0, callbacks=[clock]).history["loss"]
peaks = [tf.config.experimental.get_memory_info(gpu.name)["peak"] for gpu in tf.config.list_logical_devices("GPU")]
step_ms = 1000 * statistics.median(np.diff(ends)) / int(sys.argv[2])
print(json.dumps({"losses": losses, "step_ms": step_ms, "peak_mib": max(peaks) >> 20}))
