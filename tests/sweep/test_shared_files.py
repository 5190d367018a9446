"""Trials that write to one path. The driver is simulated."""

import json

import pytest

from tests.support import wait_until

WRITING = """
import os, sys
value = sys.argv[1]
assert not os.path.exists("fail-" + value)
with open("model", "w") as file:
    file.write(value)
with open("partial", "w") as file:
    file.write(value)
os.replace("partial", "score")
with open("cache", "wb") as file:
    file.write(bytes(2**20))
with open("own-" + value, "w") as own, open("log", "a") as log:
    own.write(value), log.write(value)
assert open("model").read() == value
"""
# Both have written before either reads.
RACING = """
import os, sys, time
value = sys.argv[1]
while value == "b" and not os.path.exists("wrote-a"):
    time.sleep(0.02)
for name, text in (("vocabulary", "the same"), ("best", value)):
    with open(name, "w") as file:
        file.write(text)
open("best").read()
open("wrote-" + value, "w").close()
while not os.path.exists("wrote-b"):
    time.sleep(0.02)
print(open("vocabulary").read(), open("best").read())
"""
# Each step waits for the one before it, which is the other trial's.
TAKING_TURNS = """
import os, sys, time
steps, files = sys.argv[1].split("+"), []
for step in steps:
    number, mode = int(step[0]), step[1:]
    while number and not os.path.exists(f"done-{number - 1}"):
        time.sleep(0.02)
    file = open("log", mode.replace("u", "r+").replace("o", "w"))
    files.append(file)
    if mode in "wa":
        file.write(step), file.close()
    open(f"done-{number}", "w").close()
if mode == "o":
    while not os.path.exists("done-1"):
        time.sleep(0.02)
    file.write(step)
"""
SAVING = """
import sys, keras, tensorflow as tf
value = keras.initializers.Constant(int(sys.argv[1]))
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, bias_initializer=value)])
model.save("model.keras"), model.save_weights("model.weights.h5")
tf.train.Checkpoint(bias=tf.Variable(int(sys.argv[1]))).write("state")
"""
# Trial 0 saves its best model, trial 1 replaces that, and then trial 0 saves a checkpoint and fails.
RESUMING = """
import os, sys, time, keras, numpy as np
value = int(sys.argv[1])
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.02)
def take_turn(epoch, logs):
    if value == 0 and epoch == 1:
        open("saved-0", "w").close(), wait_for("saved-1")
    elif value == 0 and epoch == 3 and not os.path.exists("failed"):
        open("failed", "w").close(), sys.exit(1)
start = keras.initializers.Constant(value)
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer=start)])
model.compile(keras.optimizers.SGD(0.0), "mse")
best = keras.callbacks.ModelCheckpoint("best.keras", "loss", save_best_only=True)
value and wait_for("saved-0")
turns = keras.callbacks.LambdaCallback(on_epoch_begin=take_turn)
model.fit(np.ones((2, 1)), np.ones((2, 1)), epochs=5, verbose=0, callbacks=[best, turns])
print("loaded", keras.models.load_model("best.keras").get_weights()[0].item())
open(f"saved-{value}", "w").close()
"""
LOADING = """
import keras, tensorflow as tf
for folder in ("sweeps/t/trial-0/files", "sweeps/t/trial-1/files"):
    model = keras.models.load_model(folder + "/model.keras")
    whole = model.get_weights()[1].item()
    model.load_weights(folder + "/model.weights.h5")
    state = tf.train.load_variable(folder + "/state", "bias/.ATTRIBUTES/VARIABLE_VALUE")
    print(whole, model.get_weights()[1].item(), state)
"""


def sweep(machine, *options, over="x=a,b,c"):
    return machine.tflaunch("sweep", "--over", over, *options, "t.py", "{x}")


def kept(machine, name):
    return {path.parts[-3]: path.read_text() for path in machine.dir.glob(f"sweeps/t/trial-*/files/{name}")}


def test_each_trial_keeps_its_version_also_when_the_sweep_is_continued(cpu):
    cpu.write("t.py", WRITING)
    marks = [cpu.write(f"fail-{value}", "") for value in "bc"]
    assert sweep(cpu).returncode == 1
    for mark in marks:
        mark.unlink()
    said = sweep(cpu).stderr
    assert "each one's version is in sweeps/t/trial-N/files" in said
    assert kept(cpu, "model") == kept(cpu, "score") == {"trial-0": "a", "trial-1": "b", "trial-2": "c"}
    assert kept(cpu, "own-*") == kept(cpu, "log") == {}
    assert (cpu.dir / "model").read_text() == "c"
    assert (cpu.dir / "log").read_text() == "abc"
    assert [path.stat().st_nlink for path in cpu.dir.glob("sweeps/t/*/files/cache")] == [3, 3, 3]

    assert sweep(cpu, "--fresh", over="x=d").returncode == 0
    assert kept(cpu, "*") == {}


def test_a_file_that_was_changed_between_two_runs_is_no_trials(cpu):
    cpu.write("t.py", WRITING)
    mark = cpu.write("fail-b", "")
    sweep(cpu, over="x=a,b")
    mark.unlink()
    ended = (cpu.dir / "sweeps/t/results.json").stat().st_mtime
    wait_until(lambda: cpu.write("model", "by hand").stat().st_mtime > ended)
    assert sweep(cpu, over="x=a,b").returncode == 0
    assert kept(cpu, "model") == {}


def test_a_trial_that_would_read_anothers_file_for_its_own_fails(two):
    two.write("t.py", RACING)
    finished = sweep(two, "--json", over="x=a,b")
    assert [each["status"] for each in json.loads(finished.stdout)] == [78, 0]
    assert "this trial wrote best, and trial-1 has replaced it" in (two.dir / "sweeps/t/trial-0/log").read_text()
    assert "the same b" in (two.dir / "sweeps/t/trial-1/log").read_text()


def test_a_trial_appends_to_its_own_version(two):
    two.write("t.py", TAKING_TURNS)
    assert sweep(two, over="x=0w+2a+4a,1w+3a").returncode == 0
    assert kept(two, "log") == {"trial-0": "0w2a4a", "trial-1": "1w3a"}


def test_trials_that_hold_one_file_open_have_their_own(two):
    two.write("t.py", TAKING_TURNS)
    assert sweep(two, over="x=0o,1o").returncode == 0
    assert kept(two, "log") == {"trial-0": "0o", "trial-1": "1o"}


@pytest.mark.parametrize("steps", ["0w+2r,1o", "0w+2u,1w"], ids=["only opened by the other", "updated"])
def test_other_ways_to_use_anothers_file_fail_too(two, steps):
    two.write("t.py", TAKING_TURNS)
    assert [each["status"] for each in json.loads(sweep(two, "--json", over=f"x={steps}").stdout)] == [78, 0]


@pytest.mark.full
def test_models_that_keras_and_tensorflow_save_are_kept(cpu):
    cpu.write("t.py", SAVING)
    assert sweep(cpu, over="x=1,2").returncode == 0
    assert cpu.run("python", "-c", LOADING).stdout == "1.0 1.0 1\n2.0 2.0 2\n"


@pytest.mark.full
def test_a_checkpoint_holds_the_trials_own_best_model(cpu):
    cpu.write("t.py", RESUMING)
    cpu.write("devices.yaml", "{checkpoint: {dir: ck, on_change: resume}, sweep: {parallel: 2}}")
    assert sweep(cpu, over="x=0,1").returncode == 1
    assert "1 to resume" in sweep(cpu, over="x=0,1").stderr
    assert "loaded 0.0" in (cpu.dir / "sweeps/t/trial-0/log").read_text()
