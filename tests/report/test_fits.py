"""Each fit's curves in the record and in `jobs`, with real TensorFlow."""

import json

import pytest

from tests.jobs.support import listed
from tests.support import wait_until
from tests.versions.matrix import NEWEST

pytestmark = pytest.mark.slow

FITS = """
import json, time
import numpy as np, tensorflow as tf
from tensorflow import keras

def model(name, **options):
    made = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)], name=name)
    made.compile("sgd", "mse", metrics=["mae"], **options)
    return made

def slowly():
    for _ in range(10):
        time.sleep(0.1)
        yield x, x[:, :1]

x = np.ones((8, 2), "float32")
batches = tf.data.Dataset.from_generator(slowly, output_signature=(tf.TensorSpec((8, 2)), tf.TensorSpec((8, 1))))
model("starved").fit(batches, verbose=0)
twice = batches.repeat(2).apply(tf.data.experimental.assert_cardinality(20))
model("grouped", steps_per_execution=4).fit(twice, verbose=0)
model("diverged").fit(x * np.nan, x[:, :1], verbose=0)
model("whole").fit(x, x[:, :1], epochs=4, validation_data=(x * np.nan, x[:, :1]), verbose=0)
scoring = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(f1=epoch / 4, val_mae=7.0))
fit = model("fed").fit(x, x[:, :1], 2, epochs=3, validation_data=(x, x[:, :1]), verbose=0, callbacks=[scoring])
print(json.dumps(fit.history))
"""

TRIAL = """
import json, os, sys, time
import numpy as np
from tensorflow import keras

class Pause(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        time.sleep(0.4 if self.epoch >= 2 and os.path.exists("slow") else 0)

keras.utils.set_random_seed(0)
x = np.random.normal(size=(64, 2)).astype("float32")
histories = []
for epochs in (1, 4):
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(float(sys.argv[1])), "mse")
    fit = model.fit(x, x[:, :1], batch_size=2, epochs=epochs, verbose=0, callbacks=[Pause()])
    histories.append(fit.history["loss"])
json.dump(histories, open("histories.json", "w"))
"""


@pytest.mark.versions
def test_the_record_has_each_fits_metrics_speed_and_wait_for_input(cpu, release):
    check_record(cpu, wait_is_known=release == NEWEST)


@pytest.mark.full
@pytest.mark.parametrize("keras2", [False, True], ids=["keras3", "keras2"])
def test_the_record_is_the_same_on_two_replicas(cpu, keras2):
    cpu.write("devices.yaml", "runtime: {cpu_devices: 2}")
    cpu.env["TF_USE_LEGACY_KERAS"] = str(int(keras2))
    assert "fit runs on 2 replicas" in check_record(cpu, wait_is_known=True)


def check_record(cpu, wait_is_known):
    cpu.write("fits.py", FITS)
    finished = cpu.tflaunch("run", "--report", "out", "fits.py")
    assert finished.returncode == 0, finished.stderr
    history, record = json.loads(finished.stdout), json.loads((cpu.dir / "out/run.json").read_text())
    starved, grouped, diverged, whole, fed = record["fits"]
    assert whole["steady_steps"] == 3
    assert finished.stderr.count("the val_loss of whole became NaN or infinite in epoch") == 1
    assert [epoch["steps"] for epoch in fed["epochs"]] == [4, 4, 4]
    assert starved["epochs"][0]["seconds"] > 1
    assert {name: [epoch["metrics"][name] for epoch in fed["epochs"]] for name in history} == history
    assert record["metrics"] == {name: values[-1] for name, values in history.items()}
    assert diverged["epochs"][0]["metrics"]["loss"] is None
    assert record["diverged"] == "the loss of diverged became NaN or infinite by step 1 of epoch 1"
    assert finished.stderr.count(f"tflaunch: warning: {record['diverged']}\n") == 1
    assert record["diverged"] in cpu.tflaunch("jobs").stdout
    assert "with a loss that is not finite</h1>" in (cpu.dir / "out/report.html").read_text()
    assert starved["steady_steps"] == len(starved["speeds"]) == 9
    # A busy machine can only make the steps slower.
    assert 0 < starved["epochs"][0]["steps_per_second"] < 20
    wait = starved["epochs"][0]["input_wait"]
    # Older releases, and steps_per_execution, fetch batches inside the step's graph.
    assert (wait is None and not wait_is_known) or 0.2 < wait <= 1
    assert grouped["epochs"][0]["input_wait"] is None and grouped["epochs"][0]["steps_per_second"] > 0
    assert (cpu.dir / "out/report.html").read_text().count("loss by epoch") == 5
    return finished.stderr


@pytest.mark.parametrize(
    "spec",
    [
        pytest.param("", id="keras3"),
        pytest.param("runtime: {cpu_devices: 2}", id="replicas", marks=pytest.mark.full),
        pytest.param("env: {TF_USE_LEGACY_KERAS: '1'}", id="keras2", marks=pytest.mark.full),
    ],
)
def test_a_stopped_trial_resumes_and_its_record_has_the_whole_curve(cpu, spec):
    cpu.write("devices.yaml", spec)
    cpu.write("t.py", TRIAL)
    cpu.write("slow", "")
    command = "sweep", "--name", "t", "--set", "checkpoint.dir=ck", "--over", "lr=0.001", "--json", "t.py", "{lr}"
    first = cpu.start(*command)
    job = wait_until(lambda: (job := listed(cpu).get("t.0", {})).get("epoch") == 3 and job, timeout=180)
    assert job["epochs"] == 4 and job["loss"] > 0
    cpu.tflaunch("stop", "t", check=True)
    assert json.loads(first.stdout.read())[0]["state"] == "stopped"

    (cpu.dir / "slow").unlink()
    again = cpu.tflaunch(*command)
    assert again.returncode == 0, again.stderr
    assert "1 to resume from a checkpoint" in again.stderr
    histories = json.loads((cpu.dir / "histories.json").read_text())
    fits = json.loads((cpu.dir / "sweeps/t/trial-0/run.json").read_text())["fits"]
    assert [[epoch["metrics"]["loss"] for epoch in fit["epochs"]] for fit in fits] == histories
    assert all(epoch["steps_per_second"] for epoch in fits[1]["epochs"][:2])
    assert [[resume["epochs"] for resume in fit["resumes"]] for fit in fits] == [[1], [2]]
    assert json.loads(again.stdout)[0]["metrics"] == {"loss": histories[1][-1]}
    assert 'class="resume"' in (cpu.dir / "sweeps/t/trial-0/report.html").read_text()
    assert list((cpu.dir / "ck").iterdir()) == []
    assert "1 skipped" in cpu.tflaunch(*command, check=True).stderr


STOPPED_EARLY = """
import json, os, sys
import numpy as np
from tensorflow import keras

x = np.ones((8, 1), "float32")
model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
model.compile(keras.optimizers.SGD(0.05), "mse")
stopping = keras.callbacks.EarlyStopping(patience=2, restore_best_weights=sys.argv[1] == "yes")
model.fit(x, x, epochs=20, validation_data=(x, x / 2), callbacks=[stopping], verbose=0)
with open(sys.argv[1], "w") as file:
    json.dump(model.evaluate(x, x / 2, verbose=0), file)
sys.exit(os.path.exists("fail-" + sys.argv[1]))
"""


@pytest.mark.versions
def test_a_fits_final_metrics_are_those_of_the_weights_that_it_ends_with(cpu):
    cpu.write("t.py", STOPPED_EARLY)
    python = ["--python", cpu.python] if cpu.python else []
    command = "sweep", *python, "--set=checkpoint.dir=ck", "--over=restore=yes,no", "--json", "t.py", "{restore}"
    failing = cpu.write("fail-yes", "")
    trained = json.loads(cpu.tflaunch(*command).stdout)
    failing.unlink()
    from_checkpoint = json.loads(cpu.tflaunch(*command, check=True).stdout)
    for results in (trained, from_checkpoint):
        assert [each["epoch"] for each in results] == [3, 5]
        for each in results:
            measured = json.loads((cpu.dir / each["values"]["restore"]).read_text())
            assert each["metrics"]["val_loss"] == pytest.approx(measured)
    compared = cpu.tflaunch("compare", "sweeps/t/trial-0", "sweeps/t/trial-1")
    assert compared.returncode == 65
    assert "val_loss went from" in compared.stderr
