"""A loop, or a fit on arrays, that STOP ends after 7 of 15 steps: released.py loop|fit [RATE]."""

import os
import posix
import signal
import sys

import keras
import numpy as np
import tensorflow as tf

import tflaunch


def stop_if(is_time):
    if is_time and b"STOP" in posix.environ:
        os.kill(os.getpid(), signal.SIGTERM)


class Count(keras.callbacks.Callback):
    steps = 0

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1
        print("step", self.steps)
        stop_if(self.steps == 7)


keras.utils.set_random_seed(0)
x = np.random.default_rng(0).normal(size=(40, 3)).astype("float32")
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
optimizer = keras.optimizers.Adam(float(sys.argv[2]) if sys.argv[2:] else 0.1)
if sys.argv[1] == "fit":
    model.compile(optimizer, "mse")
    print(model.fit(x, x[:, :1], batch_size=8, epochs=3, verbose=0, callbacks=[Count()]).history["loss"][-1])
    sys.exit()
batches = iter(tf.data.Dataset.from_tensor_slices(x).shuffle(40, seed=1).batch(8).repeat())
mean, chance, total = keras.metrics.Mean(), np.random.default_rng(1), 0.0
for step in tflaunch.steps(15, model=model, optimizer=optimizer):
    rows = next(batches)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(rows) - rows[:, :1]) ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    mean.update_state(loss)
    total += float(loss) + chance.random()
    print("step", step + 1)
    stop_if(step == 6)
print(total + float(mean.result()))
