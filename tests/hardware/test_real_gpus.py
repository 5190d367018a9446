"""What the simulated driver cannot show. `make test-gpu` runs these on the machine's own GPUs."""

import json
import os
import re

import pytest

from tests.hardware import two_gpus
from tests.support import BIN, ROOT, Machine

pytestmark = pytest.mark.skipif(not os.environ.get("TFLAUNCH_TEST_GPUS"), reason="needs real GPUs: make test-gpu")
PRELUDE = "import numpy as np, tensorflow as tf, tflaunch\n"
ALL_REDUCE = """
strategy = tflaunch.strategy()
def add_up():
    context = tf.distribute.get_replica_context()
    return context.all_reduce("SUM", tf.fill([1000], tf.cast(context.replica_id_in_sync_group + 1, tf.float32)))
for total in strategy.experimental_local_results(tf.function(lambda: strategy.run(add_up))()):
    print(total.device[-5:], set(total.numpy().tolist()))
"""
# One activation is over the limit by itself, so no swapping or recomputing can make the batch fit.
LARGE_BATCH = """
import keras, numpy as np
keras.utils.set_random_seed(0)
x = np.random.rand(65536, 8).astype("float32")
hidden = [keras.layers.Dense(4096, "relu") for _ in range(2)]
model = keras.Sequential([keras.Input((8,)), *hidden, keras.layers.Dense(1)])
model.compile("sgd", "mse")
print(model.fit(x, x[:, :1], batch_size=len(x), epochs=3, verbose=0).history["loss"][-1])
"""


@pytest.fixture
def real(tmp_path):
    machine = Machine(tmp_path, None, None)
    machine.env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    machine.env["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    return machine


def output(machine, spec, script):
    machine.write("devices.yaml", spec)
    finished = machine.tflaunch("run", machine.write("job.py", PRELUDE + script))
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def two_devices(machine, across_gpus):
    if across_gpus and len(json.loads(machine.tflaunch("devices", "--json").stdout)["gpus"]) < 2:
        pytest.skip("needs two gpus")
    return "gpus: 2" if across_gpus else "gpus: 1\nmemory: {split: 2, limit: 1GiB}"


def test_a_convolution(real):
    script = "y = tf.nn.conv2d(tf.ones((1, 5, 5, 2)), tf.ones((3, 3, 2, 1)), 1, 'VALID')\n"
    script += "print(y.device[-5:], y.numpy().sum())"
    assert output(real, "gpus: 1\nruntime: {soft_placement: false}", script) == "GPU:0 162.0\n"


def test_xla_with_its_cache(real):
    script = (
        "y = tf.function(lambda x: tf.exp(x) * 3, jit_compile=True)(tf.zeros(4)); print(y.device[-5:], y.numpy().sum())"
    )
    for _ in range(2):
        assert output(real, "gpus: 1\nruntime: {cache: kernels}", script) == "GPU:0 12.0\n"
    assert list(real.dir.glob("kernels/*/xla/*"))


@pytest.mark.parametrize("across_gpus", [False, True])
def test_an_all_reduce(real, across_gpus):
    assert output(real, two_devices(real, across_gpus), ALL_REDUCE) == "GPU:0 {3.0}\nGPU:1 {3.0}\n"


def test_the_limit(real):
    script = "tf.ones(2**27)\ntry: tf.ones(2**29)\nexcept tf.errors.ResourceExhaustedError: print('refused')"
    assert output(real, "gpus: 1\nmemory: {limit: 1GiB}", script) == "refused\n"


@pytest.mark.parametrize("across_gpus", [False, True])
def test_the_app_trains_on_two_replicas(real, across_gpus):
    real.write("devices.yaml", two_devices(real, across_gpus))
    finished = real.tflaunch("run", ROOT / "app/train.py")
    assert "fit runs on 2 replicas" in finished.stderr
    assert float(re.search(r"held-out accuracy: (\S+)", finished.stdout)[1]) >= 0.95


@pytest.mark.parametrize("model", two_gpus.MODELS)
def test_two_gpus_get_one_gpus_numbers_with_less_memory(real, pairs, model):
    """On Ampere and later this is in TF32, TensorFlow's default. The speed is only shown."""
    two_devices(real, across_gpus=True)
    pairs.append(pair := two_gpus.train(real, model, 20))
    assert "fit runs on 2 replicas" in pair.said
    assert not re.search("without XLA|unchecked|sit idle", pair.said), pair.said
    assert pair.loss_difference < 0.02
    assert pair.ratio("peak_mib") <= 0.65 or model == "subclassed"  # That one is too small to show it.


def test_a_batch_that_is_too_large_is_explained_and_gets_the_same_loss_in_pieces(real):
    script = real.write("job.py", LARGE_BATCH)
    whole, failed, split = (
        real.tflaunch("run", "--gpus=count=1", *(f"--set=memory.{each}" for each in keys), script)
        for keys in ([], ["limit=768MiB"], ["limit=768MiB", "microbatch=auto"])
    )
    assert "`fit` ran out of GPU memory, under a limit of 768 MiB" in failed.stderr
    assert "each batch now runs in" in split.stderr
    assert float(split.stdout) == pytest.approx(float(whole.stdout), rel=0.01)


def test_a_trace_leaves_the_gpus_work_off_the_cpu_list(real):
    assert real.tflaunch("run", "--trace", "traced", ROOT / "app/train.py", "--epochs", "1").returncode == 0
    listed = (real.dir / "traced/cpu-operations.txt").read_text()
    assert "Iterator" in listed
    assert "Conv2D" not in listed


def test_doctor_finds_nothing_wrong(real):
    finished = real.tflaunch("doctor", "--deep", timeout=900)
    assert finished.returncode == 0, finished.stdout
