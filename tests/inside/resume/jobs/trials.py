"""Trials that differ only in dropout and batch size. With a file `skip`, it leaves out those that are on record."""

import os
import posix
import signal
from pathlib import Path

import keras
import numpy as np

x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")


def begin(epoch, logs):
    print("epoch", trial, epoch)
    if b"STOP" in posix.environ and (trial, epoch) == (1, 2):
        os.kill(os.getpid(), signal.SIGTERM)


for trial, (dropout, batch) in enumerate([(0.1, 8), (0.3, 16), (0.5, 32)]):
    if Path("skip").exists() and Path(f"loss-{trial}").exists():
        continue
    keras.utils.set_random_seed(trial)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(dropout), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=begin)]
    history = model.fit(x, x[:, :1], batch_size=batch, epochs=4, verbose=0, callbacks=callbacks)
    Path(f"loss-{trial}").write_text(f"{history.history['loss'][-1]:.3f}")
