"""The loss gets the whole batch, so an exchange parts the loop from its backward pass, and XLA cannot compile it."""

import keras
import tensorflow as tf
from common import fit, x, y
from keras import layers

model = keras.Sequential([keras.Input((6, 1)), layers.SimpleRNN(3), layers.Dense(1)])
results = fit(
    model,
    x[..., None],
    y,
    loss=lambda truth, guess: tf.math.reduce_std(truth - guess),
    compiled={"jit_compile": True},
    batch_size=25,
)
