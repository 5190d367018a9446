"""A fit on two workers: each decodes its own rows, the numbers are one device's, and the chief alone writes logs."""

import json
import re

import pytest

from tests.launch.supervise.test_workers import ends, free_addresses, tf_config

FITS = """
import importlib.util, json, os, sys
import numpy as np, tensorflow as tf
import tensorflow.summary
keras = __import__(sys.argv[1])
if not importlib.util.find_spec("tensorboard"):
    scalar = lambda name, data, step: tf.summary.write(name, data, step)
    sys.modules["tensorflow.summary"].scalar = tf.summary.scalar = tf.compat.v2.summary.scalar = scalar
rank = os.environ.get("RANK", "alone")
decoded = tf.Variable(0)

def decode(number):
    decoded.assign_add(1)
    return tf.sin(tf.cast(number, tf.float32) * [1.0, 2.0, 3.0]), tf.cast(number % 3 == 0, tf.float32)[None]

def trained(dataset, loss, **options):
    start = keras.initializers.Constant(0.1)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer=start)])
    model.compile(keras.optimizers.SGD(0.1), loss, metrics=["mae"])
    decoded.assign(0)
    history = model.fit(dataset, epochs=2, verbose=0, **options).history
    model.save("model.h5")
    keras.models.load_model("model.h5", compile=False)
    numbers = [*np.concatenate(model.get_weights(), None), *np.concatenate(list(history.values()))]
    return {"numbers": list(map(float, numbers)), "decoded": int(decoded)}

class Log(keras.callbacks.CSVLogger):
    def on_epoch_end(self, epoch, logs):
        super().on_epoch_end(epoch, {**logs, "writer": rank * (1 + 50 * (rank == "1"))})

# The last batch has one row, which two replicas cannot share.
rows = tf.data.Dataset.range(81)
dataset = rows.map(decode).shuffle(30, seed=1).batch(8).prefetch(1)
writers = [Log("shared.csv"), keras.callbacks.CSVLogger(f"{rank}.csv"), keras.callbacks.TensorBoard("board")]
fits = [trained(dataset, "mse", class_weight={0: 1.0, 1: 3.0}, callbacks=writers)]
over_the_batch = lambda targets, outputs: tf.sqrt(tf.reduce_mean((targets - outputs) ** 2))
fits.append(trained(dataset, over_the_batch, validation_data=dataset))
print("the orders differ from here on", file=sys.stderr, flush=True)
trained(rows.shuffle(81, seed=int(rank == "1")).map(decode).batch(8), "mse")
print(json.dumps({"fits": fits, "path": writers[0].filename, "pid": os.getpid()}))
"""


def train_alone_and_on_workers(machine, package):
    alone, shared = machine(None), machine(None)
    finished = alone.run("python", alone.write("job.py", FITS), package)
    assert finished.returncode == 0, finished.stderr
    shared.write("job.py", FITS)
    chief, worker = free_addresses(2)
    cluster = {"chief": [chief], "worker": [worker], "ps": []}
    environs = [{"TF_CONFIG": tf_config(cluster, role), "RANK": rank} for rank, role in enumerate(("chief", "worker"))]
    results = ends([shared.start("run", "job.py", package, env=each | {"TFLAUNCH_DEBUG": 1}) for each in environs])
    assert [status for status, *_ in results] == [0, 0], results
    return json.loads(finished.stdout), [(json.loads(output), said) for _, output, said in results], shared.dir


@pytest.mark.full
@pytest.mark.versions
def test_two_workers_decode_half_each_get_one_devices_numbers_and_write_one_log(machine, release):
    check_two_workers(machine, "keras")


@pytest.mark.full
def test_so_they_do_on_tf_keras(machine):
    check_two_workers(machine, "tf_keras")


def check_two_workers(machine, package):
    alone, workers, folder = train_alone_and_on_workers(machine, package)
    for outcome, said in workers:
        for ours, theirs in zip(outcome["fits"], alone["fits"], strict=True):
            assert ours["numbers"] == pytest.approx(theirs["numbers"], abs=1e-5)
        # Two epochs of 81 rows, of which each worker has 40 and the last. Keras may read ahead for a third.
        assert 2 * 41 <= outcome["fits"][0]["decoded"] <= 3 * 41 < 2 * 81 <= alone["fits"][0]["decoded"]
        assert said.count("each worker runs the input's maps on its own rows only") == 3
        same_order, other_orders = said.split("the orders differ from here on")
        assert ["the workers' batches differ" in each for each in (same_order, other_orders)] == [False, True]
        assert outcome["path"] == "shared.csv"

    assert re.fullmatch(r"epoch,.*writer.*\n(\d,.*,0(,NA)*\n){2}", (folder / "shared.csv").read_text())
    assert [len((folder / f"{rank}.csv").read_text().splitlines()) for rank in (0, 1)] == [3, 3]
    events = [path.name for path in (folder / "board").rglob("events.*")]
    assert {f".{workers[0][0]['pid']}." in name for name in events} == {True}
    assert list(folder.rglob(".*")) == []
