"""A hand-written loop under tflaunch.strategy(), which is the default strategy under plain Python."""

import keras
import tensorflow as tf
from common import network, outcome, x, y

import tflaunch

strategy = tflaunch.strategy()
with strategy.scope():
    model, optimizer = network(), keras.optimizers.SGD(0.05)
    optimizer.build(model.trainable_weights)


def step(rows, targets):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum((model(rows) - targets) ** 2) / 24
    optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights))


run = tf.function(lambda batch: strategy.run(step, args=batch))
for batch in strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensor_slices((x, y)).batch(24, True)):
    run(batch)
results = outcome(model)
