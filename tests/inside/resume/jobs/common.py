"""Many small jobs with one import of TensorFlow. Each script here takes the names of the scenarios to run.

A scenario runs in a fork, and prints lines of JSON. With STOP in the environment, it signals itself on its way.
"""

import contextlib
import json
import os
import posix
import signal
import sys
import zlib

import numpy as np
import tensorflow as tf
from tensorflow import keras

X = np.random.default_rng(0).normal(size=(42, 3)).astype("float32")
Y = X[:, :1] * 2
Callback, Lambda = keras.callbacks.Callback, keras.callbacks.LambdaCallback
SCENARIOS = {}
NAME = ""


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def plain(value):
    return value.decode() if isinstance(value, bytes) else value.tolist()


def note(kind, value=1):
    os.write(1, json.dumps([NAME, kind, value], default=plain).encode() + b"\n")


def is_first_run():
    """From the copy that tflaunch does not watch, as a real signal is no change to the job."""
    return b"STOP" in posix.environ


def stop(number=signal.SIGTERM):
    if is_first_run():
        os.kill(os.getpid(), number)


class Watch(Callback):
    def __init__(self, at=(1, 2), number=signal.SIGTERM):
        super().__init__()
        self.at, self.number = at, number

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        note("step", [self.epoch, batch])
        if (self.epoch, batch) == self.at:
            stop(self.number)


def net(*layers, optimizer="adam", **options):
    model = keras.Sequential([*layers, keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)])
    model.compile(optimizer, "mse", metrics=["mae"], **options)
    return model


def fit(model, *data, watch=None, callbacks=(), epochs=3, **options):
    history = model.fit(*data, epochs=epochs, verbose=0, callbacks=[*callbacks, watch or Watch()], **options)
    return [history.history, model.get_weights()]


def fit_arrays(model=None, **options):
    return fit(model or net(), X, Y, batch_size=8, **options)


def rows():
    return tf.data.Dataset.from_tensor_slices((X, Y))


def main():
    global NAME
    os.environ.get("EDIT")  # Tests change this in place of the code.
    keras.Model  # noqa: B018  (TensorFlow imports Keras on first use)
    for NAME in sys.argv[1:]:
        print("====", NAME, file=sys.stderr, flush=True)
        if os.fork():
            status = os.wait()[1]
            note("status", -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status))
            continue
        keras.utils.set_random_seed(zlib.crc32(NAME.encode()))
        with contextlib.redirect_stdout(sys.stderr):
            note("result", SCENARIOS[NAME]())
        sys.exit()
