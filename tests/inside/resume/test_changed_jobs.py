"""A job that is run again after an edit, a move or a change to its data."""

import os

import pytest

from tests.inside.resume.support import SAVING

pytestmark = pytest.mark.slow
START = """
import os, keras, numpy as np, tensorflow as tf
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
"""
LATE_IMPORT = """
def schedule(epoch):
    from settings import RATE
    return RATE
x = np.ones((8, 1))
model.set_weights([np.zeros((1, 1)), np.zeros(1)])
history = model.fit(x, x, epochs=2, verbose=0, callbacks=[keras.callbacks.LearningRateScheduler(schedule)])
print(round(history.history["loss"][-1], 3))
open("out/model", "w")
"""
ON_A_FILE = """
lines = tf.data.TextLineDataset(os.path.abspath("labels.txt")).take(4)
rows = lines.map(lambda line: ([1.0], [tf.strings.to_number(line)])).batch(2)
print(model.fit(rows, epochs=EPOCHS, verbose=0, callbacks=[keras.callbacks.CSVLogger(f"{os.getpid()}.csv")]).epoch)
raise SystemExit(3)
"""


def files(machine):
    return {path.name: path.read_bytes() for path in machine.dir.glob("saved/fit*")}


def test_a_module_that_a_callback_imports_late_is_part_of_the_job(cpu):
    cpu.write("job.py", START + LATE_IMPORT)
    cpu.write("settings.py", "RATE = 0.001")
    assert cpu.tflaunch(*SAVING, "job.py").stdout == "0.992\n"
    cpu.write("settings.py", "RATE = 0.2")
    before, refused = files(cpu), cpu.tflaunch(*SAVING, "job.py")
    assert refused.returncode == 78
    assert refused.stdout == ""
    assert files(cpu) == before
    assert "fit-0.ckpt is from before a change to settings.py\n" in refused.stderr
    assert cpu.tflaunch(*SAVING, "--resume", "job.py").stdout == "0.992\n"

    cpu.write("settings.py", "RATE = 0.125")
    (cpu.dir / "out").mkdir()
    fresh = cpu.tflaunch(*SAVING, "--set", "checkpoint.on_change=fresh", "job.py")
    assert fresh.returncode == 0
    assert fresh.stdout == "0.25\n"
    assert list((cpu.dir / "saved").iterdir()) == []


@pytest.mark.full
def test_an_unseeded_fit_without_callbacks_of_its_own_follows_only_its_data(cpu):
    cpu.write("job.py", START + ON_A_FILE.replace("EPOCHS", "2"))
    labels = cpu.write("labels.txt", "1\n" * 2_500_000)
    first = {"SLURM_JOB_ID": 7}
    assert cpu.tflaunch(*SAVING, "job.py", env=first).returncode == 3

    cpu.write("job.py", "print('edited')" + START + ON_A_FILE.replace("EPOCHS", "3"))
    os.utime(labels, (0, 0))  # As when a requeued job copies its data afresh.
    cpu.dir = cpu.dir.rename(cpu.root / "moved")
    resumed = cpu.tflaunch(*SAVING, "job.py", env=first | {"SLURM_RESTART_COUNT": 1})
    assert "this fit had done 2 of 3 epochs" in resumed.stderr
    assert resumed.stdout == "edited\n[0, 1, 2]\n"

    cpu.write("labels.txt", "1\n2\n" + "1\n" * 2_499_998)
    refused = cpu.tflaunch(*SAVING, "job.py")
    assert refused.returncode == 78
    assert "a change to labels.txt\n" in refused.stderr


@pytest.mark.full
def test_files_that_the_script_makes_for_its_dataset_rest_on_its_code(cpu):
    script = "open('labels.txt', 'w').write('1\\n1\\n1\\nLAST')" + START + ON_A_FILE.replace("EPOCHS", "2")
    said = [cpu.tflaunch(*SAVING, cpu.write("job.py", script.replace("LAST", last))).stderr for last in "112"]
    assert "this fit had finished" in said[1]
    assert "a change to job.py\n" in said[2]


@pytest.mark.full
def test_a_layer_that_acts_otherwise_only_in_validation_makes_another_fit(cpu):
    script = """
        import keras, numpy as np
        class Scale(keras.layers.Dense):
            def call(self, x, training=False):
                return super().call(x) * (1 if training else FACTOR)
        model, x = keras.Sequential([Scale(1)]), np.ones((8, 1))
        model.compile("sgd", "mse")
        model.fit(x, x, validation_split=0.5, verbose=0)
        raise SystemExit(3)
    """
    jobs = (script.replace("FACTOR", factor) for factor in ("2", "1 + 1", "3"))
    said = [cpu.tflaunch(*SAVING, cpu.write("job.py", job)).stderr for job in jobs]
    assert "this fit had finished" in said[1]
    assert "it differs in its validation step" in said[2]


@pytest.mark.full
def test_a_hand_written_loop_goes_by_the_fingerprint(cpu):
    script = """
        import tensorflow as tf, tflaunch
        weight = tf.Variable(1.0)
        for _ in tflaunch.steps(2, weight=weight):
            weight.assign_add(RATE)
        raise SystemExit(str(float(weight)))
    """
    assert cpu.tflaunch(*SAVING, cpu.write("job.py", script.replace("RATE", "1"))).stderr.endswith("3.0\n")
    assert cpu.tflaunch(*SAVING, cpu.write("job.py", script.replace("RATE", "2"))).returncode == 78
    assert cpu.tflaunch(*SAVING, "--fresh", cpu.dir / "job.py").stderr.endswith("5.0\n")
