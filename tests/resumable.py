"""A job with state everywhere that a checkpoint must reach. It prints a line for each step, and then what it learnt."""

import argparse
import hashlib
import json
import os
import posix
import shlex
import signal
import sys
import time

import keras
import numpy as np
import tensorflow as tf

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--units", type=int, default=5)
parser.add_argument("--die-in-save", type=int, help="be killed while writing this checkpoint")
parser.add_argument("--stop-at", help="signal the last worker at this step, such as `second 1 2`")
parser.add_argument("--signal", default="SIGTERM")
parser.add_argument("--status", type=int, default=0)
# From the copy that tflaunch does not watch, so that a run with another way of stopping is the same job.
args = parser.parse_args(sys.argv[1:] + shlex.split(posix.environ.get(b"STOPPING", b"").decode()))
cluster = json.loads(os.environ.get("TF_CONFIG", "{}"))
workers = cluster.get("cluster", {}).get("worker", ["alone"])

saves, fsync = [], os.fsync


def fsync_or_die(descriptor):
    saves.append(descriptor)
    if len(saves) == args.die_in_save:
        os.ftruncate(descriptor, 100)
        os.kill(os.getpid(), signal.SIGKILL)
    fsync(descriptor)


os.fsync = fsync_or_die
keras.utils.set_random_seed(3)
x = np.random.normal(size=(40, 4)).astype("float32")
y = x[:, :1] * 2
shuffled = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(40).batch(10)
rates = []


def noisy_batches():
    while True:
        rows = np.random.choice(40, 10)
        yield x[rows], y[rows]


class Progress(keras.callbacks.Callback):
    def __init__(self, stage):
        super().__init__()
        self.stage = stage

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        place = f"{self.stage} {self.epoch} {batch}"
        print(place, flush=True)
        if place == args.stop_at and cluster.get("task", {}).get("index", 0) == len(workers) - 1:
            os.kill(os.getpid(), signal.Signals[args.signal])
        time.sleep(0.01)


class Rates(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.rates = rates

    def on_epoch_end(self, epoch, logs=None):
        self.rates.append(float(self.model.optimizer.learning_rate))


model = keras.Sequential([keras.layers.Dense(args.units, "tanh"), keras.layers.Dropout(0.3), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.05, use_ema=True), "mse")
first = model.fit(shuffled, epochs=2, verbose=0, shuffle=False, callbacks=[Progress("first"), Rates()])
model.compile(keras.optimizers.Adam(0.05), "mse")
callbacks = [
    keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.9, min_delta=0.05),
    keras.callbacks.EarlyStopping(patience=1000, min_delta=0.01, restore_best_weights=True),
    keras.callbacks.CSVLogger("log.csv"),
    Progress("second"),
    Rates(),
]
second = model.fit(
    noisy_batches(),
    steps_per_epoch=4,
    epochs=args.epochs,
    validation_data=(x, y),
    verbose=0,
    shuffle=False,
    callbacks=callbacks,
)
weights = hashlib.sha256(b"".join(weight.tobytes() for weight in model.get_weights())).hexdigest()
print(json.dumps({"weights": weights, "first": first.history, "second": second.history, "rates": rates}))
raise SystemExit(args.status)
