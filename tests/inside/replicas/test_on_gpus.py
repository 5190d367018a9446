"""Where a fit puts its work on simulated GPUs. No kernel runs there, so the numbers are tested in test_corpus.py."""

import json
import re
from pathlib import Path

import pytest

from tests.hardware import two_gpus
from tests.support import xla_with_wheels

pytestmark = pytest.mark.slow

# The simulator has no cuBLAS and computes no shapes, so there is no Dense layer, and every batch is full. A check's
# numbers mean nothing there, so the specs name their strategy.
MODEL = """
import keras, numpy as np, tensorflow as tf
devices = set()

class Witness(keras.layers.Layer):
    def call(self, rows):
        rows = tf.identity(rows)
        devices.add(rows.device[-5:])
        return rows

class Scale(keras.layers.Layer):
    def build(self, shape):
        self.factor = self.add_weight((3,), "ones")

    def call(self, rows):
        return rows * self.factor

class OwnStep(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0], training=True) - data[1]) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {}

def fit(*layers, kind=keras.Sequential, loss="mse", **compiled):
    model = kind([keras.Input((3,)), *layers, Witness()])
    model.compile("sgd", loss, **compiled)
    model.fit(np.ones((10, 3), "float32"), np.ones((10, 3), "float32"), batch_size=10, verbose=0)
    return model
"""
WORKERS = "gpus: [1, 2]\nworkers: 2\nstrategy: {{kind: multi_worker, all_reduce: {}}}"


def simulating(*flags):
    unsupported = ("--xla_gpu_autotune_level=0", "--xla_gpu_enable_command_buffer=")
    return {"FAKEGPU_IDLE_KERNELS": "1", **xla_with_wheels(*unsupported, *flags)}


def run(dgx, spec, script):
    dgx.write("devices.yaml", spec)
    environ = simulating(f"--xla_dump_to={dgx.dir}/xla")
    finished = dgx.tflaunch("run", dgx.write("job.py", MODEL + script), env=environ, timeout=400)
    assert finished.returncode == 0, finished.stderr
    assert "fit runs on 2 replicas" in finished.stderr
    assert not re.search("sit idle|without XLA|runs on one device", finished.stderr), finished.stderr
    return finished


@pytest.mark.parametrize(
    ("spec", "gpus", "uses_nccl"),
    [
        ("gpus: [1, 2]\nstrategy: mirrored", {1, 2}, True),
        pytest.param(WORKERS.format("nccl"), {1, 2}, True, marks=pytest.mark.full),
        pytest.param(WORKERS.format("auto"), {1, 2}, False, marks=pytest.mark.full),
        pytest.param(
            "gpus: [1, 2]\nstrategy: {kind: mirrored, all_reduce: copy}", {1, 2}, False, marks=pytest.mark.full
        ),
        pytest.param("gpus: [1]\nmemory: {split: 2}\nstrategy: mirrored", {1}, False, marks=pytest.mark.full),
    ],
    ids=["mirrored", "workers by nccl", "workers by grpc", "copy", "split"],
)
def test_xla_compiles_two_programs_for_each_replica(machine, spec, gpus, uses_nccl):
    dgx = machine("dgx8")
    # Where a check fails, Keras's own step is tried again with a gather, for which workers need computed shapes.
    kind = "OwnStep" if "workers" in spec else "keras.Sequential"
    script = f"model = fit(Scale(), keras.layers.Dropout(0.1), kind={kind})\n"
    finished = run(dgx, spec, script + "print(model.jit_compile, sorted(devices - {''}))")
    replicas = ["GPU:0"] if "workers" in spec else ["GPU:0", "GPU:1"]
    assert f"True {replicas}" in finished.stdout
    assert dgx.contexts() == gpus
    assert len(list(dgx.dir.glob("xla/*tflaunch_step_*program*gpu_after_optimizations.txt"))) >= 2 * len(replicas)
    assert {gpu for call, gpu in dgx.nccl_calls() if call == "ncclAllReduce"} == (gpus if uses_nccl else set())


@pytest.mark.versions(keras3=True)
def test_weights_of_any_dtype_a_loss_over_the_batch_and_predict(machine):
    script = """
fit(Scale(dtype="bfloat16"), Scale(dtype="float32"), Scale(dtype="float64"), jit_compile=False)
fit(Scale(), loss=lambda a, b: keras.ops.mean((a - b) ** 2), jit_compile=False)
devices.clear()
model = keras.Sequential([keras.Input((3,)), Witness()])
model.compile(jit_compile=False)
print(model.predict(np.ones((1200, 3), "float32"), batch_size=1200, verbose=0).shape, sorted(devices - {""}))
"""
    dgx = machine("dgx8")
    assert run(dgx, "gpus: [1, 2]\nstrategy: mirrored", script).stdout == "(1200, 3) ['GPU:0', 'GPU:1']\n"
    assert {("ncclAllReduce", 1), ("ncclAllReduce", 2)} <= set(dgx.nccl_calls())


def gpu_figures(dgx, policy, *options):
    script = Path(__file__).with_name("gpu_step.py")
    finished = dgx.tflaunch("run", *options, script, policy, env=simulating(), timeout=400)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


@pytest.mark.full
def test_each_of_two_gpus_takes_about_half_the_memory_and_launches_few_operations(machine):
    dgx = machine("dgx8")
    one = gpu_figures(dgx, "mixed_float16", "--gpus=device=1")
    two = gpu_figures(dgx, "mixed_float16", "--gpus=1,2", "--set=strategy=mirrored")
    assert max(two["peaks"]) <= 0.65 * one["peaks"][0]
    assert 2 < min(two["launched"]) <= max(two["launched"]) < 30


@pytest.mark.full
def test_replicas_that_run_out_of_memory_do_not_go_back_to_one_gpu(machine):
    script = """
class Wide(keras.layers.Layer):
    def call(self, rows):
        return rows + tf.stop_gradient(tf.reduce_max(tf.tile(rows[..., None], [1, 1, 2**18]), -1))

model = keras.Sequential([keras.Input((3,)), Scale(), Wide()])
model.compile("sgd", "mse", jit_compile=False)
model.fit(np.ones((400, 3), "float32"), np.ones((400, 3), "float32"), batch_size=400, verbose=0)
"""
    dgx = machine("dgx8")
    dgx.write("devices.yaml", "{gpus: [1, 2], strategy: mirrored, memory: {limit: 512}}")
    finished = dgx.tflaunch("run", dgx.write("job.py", MODEL + script), env=simulating())
    assert finished.returncode == 1
    assert "ResourceExhaustedError" in finished.stderr
    assert finished.stderr.count("Traceback (most recent call last)") == 1
    assert "sit idle" not in finished.stderr


@pytest.mark.full
@pytest.mark.parametrize("model", two_gpus.MODELS)
def test_the_tests_for_real_gpus_start(machine, model):
    pair = two_gpus.train(machine("dgx8"), model, 1, "--set=strategy=mirrored", env=simulating())
    assert "fit runs on 2 replicas" in pair.said
    assert f"| {model} |" in two_gpus.table([pair])
