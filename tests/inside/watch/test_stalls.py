"""A loop that stops moving says what it waits for, and a time limit ends the job."""

import json
import os
import signal
import time

import pytest

from tests.support import wait_until
from tflaunch.inside.watch.progress import about_slow_input
from tflaunch.inside.watch.stalls import Silence

# Five minutes are too long for a test.
IMPATIENT = "from tflaunch.inside.watch import stalls; stalls.LEAST_S, stalls.LOOK_EVERY_S = 1, 0.05\n"
LOOP = """import sys, time, tflaunch
for step in tflaunch.steps(10**6):
    print(step, flush=True)
    sys.stdin.readline()
"""
FITS = """import threading, time, keras, numpy as np
from tflaunch.inside.watch import stalls; stalls.LEAST_S, stalls.LOOK_EVERY_S, stalls.TIMES_THE_LONGEST = 2.5, 0.05, 0
rows = np.ones((4, 1), "float32")
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")

def batches(count, pause, until=None):
    for number in range(count):
        time.sleep(pause)
        if number == until:
            time.sleep(5)
        yield rows, rows

class Slow(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        time.sleep(5)

model.fit(batches(2, 0), validation_data=batches(30, 0.1), verbose=0)
model.fit(batches(30, 0, until=20), verbose=0)
model.fit(rows, rows, callbacks=[Slow()], verbose=0)
"""


def after(*looks):
    silence = Silence()
    for seconds, has_moved, is_first_step, cpu_s in looks:
        silence.observe(seconds, has_moved=has_moved, is_first_step=is_first_step, cpu_s=cpu_s)
    return silence


STEP = (1, True, False, 1)


@pytest.mark.parametrize(
    ("looks", "is_stall"),
    [
        ([STEP, (299, False, False, 0)], False),
        ([STEP, (300, False, False, 0)], True),
        ([STEP, (300, False, False, 300)], True),
        ([STEP, (100, False, False, 0), STEP, (999, False, False, 0)], False),
        ([STEP, (100, False, False, 0), STEP, (1000, False, False, 0)], True),
        ([STEP, (5000, False, False, 0), STEP, (300, False, False, 0)], True),
        ([(3600, False, True, 3600)], False),
        ([(3600, False, True, 3600), (300, False, True, 300)], True),
        ([(300, False, True, 1)], True),
    ],
    ids=["short", "long", "busy", "slow steps", "ten slow steps", "again", "compiling", "spinning", "blocked at once"],
)
def test_what_is_a_stall(looks, is_stall):
    assert after(*looks).is_stall == is_stall


def test_slow_input_is_most_of_the_time_and_more_than_a_bare_fetch():
    assert "80%" in about_slow_input(10, 100, 8)
    assert about_slow_input(10, 100, 4) is None
    assert about_slow_input(5, 50, 4) is None
    assert about_slow_input(10, 20_000, 8) is None


def test_jobs_shows_a_stalled_loop_until_it_moves_and_there_is_one_warning(cpu):
    def row():
        return json.loads(cpu.tflaunch("jobs", "--json").stdout)[0]

    job = cpu.start("run", "-q", cpu.write("job.py", IMPATIENT + LOOP))
    job.stdout.readline()
    assert "job.py:5" in wait_until(lambda: row()["reason"])
    assert row()["state"] == "stalled"
    wait_until(lambda: print(file=job.stdin, flush=True) or row()["state"] == "running")
    job.terminate()
    (warning,) = job.communicate()[1].splitlines()
    assert "the job waits for the script's own code" in warning


def test_the_stall_limit_also_ends_a_process_that_holds_pythons_lock(cpu):
    script = (
        "import ctypes, time, tflaunch\nfor _ in tflaunch.steps(1):\n    time.sleep(0.5); ctypes.PyDLL(None).sleep(200)"
    )
    finished = cpu.tflaunch("run", "--set", "timeout.stall=1s", cpu.write("job.py", script))
    assert finished.returncode == 124
    assert "no progress for 1 s" in finished.stderr


def test_a_stall_of_any_local_worker_ends_the_job(cpu):
    script = """
    import json, os, time, tflaunch
    for _ in tflaunch.steps(1000):
        time.sleep(200 if json.loads(os.environ["TF_CONFIG"])["task"]["index"] else 0.1)
    """
    job = cpu.write("job.py", script)
    cpu.write("devices.yaml", "{workers: 2, strategy: none, timeout: {stall: 1s}}")
    finished = cpu.tflaunch("run", job)
    assert finished.returncode == 124
    assert "[worker 0] tflaunch: warning" not in finished.stderr


def test_watched_steps_can_be_used_as_a_range(cpu):
    script = "import tflaunch; steps = tflaunch.steps(1, 4); print(len(steps), steps[-1], *reversed(steps), *steps)"
    assert cpu.tflaunch("run", cpu.write("job.py", script)).stdout == "3 3 3 2 1 1 2 3\n"


def test_a_pause_is_no_stall(cpu):
    job = cpu.start(
        "run", "--set", "timeout.stall=5s", cpu.write("job.py", LOOP.replace("10**6", "2")), process_group=0
    )
    job.stdout.readline()
    os.killpg(job.pid, signal.SIGSTOP)
    time.sleep(6)
    os.killpg(job.pid, signal.SIGCONT)
    time.sleep(0.6)
    said = job.communicate("\n\n")[1]
    assert job.returncode == 0, said


@pytest.mark.slow
@pytest.mark.versions
def test_a_fit_names_the_line_in_its_input_or_callback_and_validation_is_progress(cpu):
    finished = cpu.tflaunch("run", cpu.write("job.py", FITS))
    assert finished.returncode == 0, finished.stderr
    waits = [line.partition("waits for ")[2] for line in finished.stderr.splitlines() if "no step has ended" in line]
    assert waits == [f"input, at {cpu.dir}/job.py:11", f"a callback, at {cpu.dir}/job.py:16"]


@pytest.mark.slow
@pytest.mark.full
def test_a_filling_shuffle_buffer_and_slow_input_are_named(cpu):
    script = """
    import time, keras, numpy as np, tensorflow as tf
    from tflaunch.inside.watch import progress, stalls
    stalls.FILLING_S, stalls.LOOK_EVERY_S, progress.SLOW_INPUT_AFTER_S = 0.5, 0.1, 1

    def rows():
        for _ in range(100):
            time.sleep(0.05)
            yield np.ones((1, 1), "float32"), np.ones((1, 1), "float32")

    data = tf.data.Dataset.from_generator(rows, output_signature=(tf.TensorSpec((1, 1)),) * 2).shuffle(40)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(data, verbose=0)
    """
    said = cpu.tflaunch("run", cpu.write("job.py", script)).stderr
    assert f"must fill: the shuffle buffer of 40 elements at {cpu.dir}/job.py:10" in said
    assert said.count("job.py:13: `fit` waits for input") == 1
