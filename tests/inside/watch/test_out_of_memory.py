"""A job takes only the GPU memory that it needs, and says what filled it. The driver is simulated."""

import re

import pytest

from tests.inside.replicas.test_on_gpus import simulating
from tests.simulator import gpu_line
from tflaunch.inside.watch.out_of_memory import Call, Facts, changes, explanation

FIT = Call("fit", "train.py:9", weights_mib=100, optimizer_mib=200, batch_size=64, is_float32=True)
FULL = Facts(peak_mib=15000, limit_mib=None, total_mib=16384, others_mib=0, asked_for=None, call=FIT)
# No biases and no XLA, so that the simulated driver can run it. One activation, of 128 MiB, is over the limit alone:
# TensorFlow would swap smaller ones to the host, and the batch would then fit or not by the order of its threads.
LARGE_BATCH = """
import keras, numpy as np, tensorflow as tf
x = np.zeros((4096, 64), "float32")
hidden = keras.layers.Dense(8192, "relu", use_bias=False)
model = keras.Sequential([keras.Input((64,)), hidden, keras.layers.Dense(1, use_bias=False)])
model.compile("sgd", "mse", jit_compile=False)
model.fit(x, x[:, :1], batch_size=len(x), verbose=0)
"""
# Idle kernels leave stale memory where a result should be, so a check on the simulated driver can find anything.
WHATEVER_THE_CHECK = """import keras
from tflaunch.inside.replicas import acceptance
acceptance.accept = lambda *_, **__: None"""
LARGE_ARRAYS = """
import numpy as np, tensorflow as tf
keras = tf.keras
x = np.ones((640, 65536), "float32")
model = keras.Sequential([keras.Input((65536,)), keras.layers.Dense(1, use_bias=False)])
model.compile("sgd", "mse", jit_compile=False)
model.fit(x, x[:, :1], batch_size=4, steps_per_epoch=2, validation_data=(x, x[:, :1]), validation_steps=2, verbose=0)
same = keras.Sequential([keras.Input((65536,)), keras.layers.ReLU()])
same.compile(jit_compile=False)
print(same.predict(x, batch_size=16, verbose=0).shape, tf.config.experimental.get_memory_info("GPU:0")["peak"] >> 20)
"""


@pytest.mark.parametrize(
    ("facts", "best"),
    [
        (FULL, "memory: {microbatch: auto}"),
        (FULL._replace(peak_mib=2000, others_mib=14000), "gpus: {idle: true, wait: 1h}"),
        (FULL._replace(call=FIT._replace(why_whole="batch norm")), "batch_size=32"),
        (FULL._replace(call=FIT._replace(method="evaluate", is_validation=True)), "validation_batch_size=32"),
        (FULL._replace(peak_mib=250, limit_mib=256), "memory: {limit: 512MiB}"),
        (FULL._replace(call=FIT._replace(weights_mib=5000, optimizer_mib=10000)), 'optimizer="adafactor"'),
        (FULL._replace(call=None), "a smaller batch size"),
        (FULL._replace(has_auto_pieces=True, call=FIT._replace(is_float32=False)), "gpus: {min_memory: 20GiB}"),
    ],
    ids=["step", "neighbours", "cannot split", "validation", "weights over the limit", "state", "own loop", "one row"],
)
def test_the_best_change_comes_first(facts, best):
    assert next(changes(facts))[0] == best


def test_what_is_not_known_is_not_said():
    said = explanation(FULL._replace(call=None, others_mib=None))
    assert "weights" not in said
    assert "other processes" not in said


@pytest.mark.slow
def test_a_batch_that_is_too_large_is_explained_after_the_traceback_and_runs_in_pieces(machine):
    m = machine([gpu_line(0)])
    run = ("run", "--set", "memory.limit=100MiB")
    failed = m.tflaunch(*run, m.write("job.py", LARGE_BATCH), env=simulating())
    assert failed.returncode == 1
    explained = failed.stderr.rpartition("ResourceExhaustedError")[2]
    assert "job.py:6: `fit` ran out of GPU memory, under a limit of 100 MiB, on a GPU of 81920 MiB" in explained
    assert "weights: 2 MiB; optimizer state: 0 MiB" in explained
    assert re.search(r"best first:\s+memory: \{microbatch: auto\}", explained)
    script = m.write("job.py", WHATEVER_THE_CHECK + LARGE_BATCH)
    split = m.tflaunch(*run, "--set", "memory.microbatch=auto", script, env=simulating())
    assert split.returncode == 0, split.stderr
    assert "each batch now runs in 2 pieces" in split.stderr


@pytest.mark.full
def test_a_script_that_catches_the_error_hears_nothing(machine):
    m = machine([gpu_line(0)])
    script = re.sub(r"model.fit.*", r"try: \g<0>\nexcept tf.errors.ResourceExhaustedError: pass", LARGE_BATCH)
    finished = m.tflaunch("run", "-q", "--set", "memory.limit=100MiB", m.write("job.py", script), env=simulating())
    assert finished.returncode == 0
    assert "tflaunch:" not in finished.stderr


@pytest.mark.slow
@pytest.mark.versions
def test_arrays_and_predictions_stay_on_the_host(machine):
    m = machine([gpu_line(0)])
    job = m.write("job.py", LARGE_ARRAYS)
    finished = m.tflaunch("run", "--set", "memory.limit=128MiB", job, env={"FAKEGPU_IDLE_KERNELS": 1})
    assert finished.returncode == 0, finished.stderr
    shape, _, peak_mib = finished.stdout.rpartition(" ")
    assert shape == "(640, 65536)"
    assert int(peak_mib) < 40
