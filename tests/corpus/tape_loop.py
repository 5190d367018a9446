"""A hand-written loop that knows nothing of strategies."""

import keras
import tensorflow as tf
from common import network, outcome, x, y

model, optimizer = network(), keras.optimizers.SGD(0.05)
for _ in range(4):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x) - y) ** 2)
    optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights))
results = outcome(model)
