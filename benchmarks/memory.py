"""What watching a fit, arrays on the host and microbatches cost, beside plain Python."""

import contextlib

from benchmarks.pairs import report
from benchmarks.training import KEEP_MEMORY, START, steady_seconds
from tests import simulator
from tests.inside.replicas.test_on_gpus import simulating
from tests.inside.watch.test_out_of_memory import WHATEVER_THE_CHECK
from tests.support import Machine

# No biases and no XLA, so that the simulated driver can run it.
DENSE = """
x = np.random.rand({rows}, {inputs}).astype("float32")
hidden = [keras.layers.Dense({width}, "relu", use_bias=False) for _ in range({depth})]
model = keras.Sequential([keras.Input(x.shape[1:]), *hidden, keras.layers.Dense(1, use_bias=False)])
model.compile("sgd", "mse", jit_compile=False)
"""
FIT = "model.fit({}, epochs=10**6, verbose=0, callbacks=[Clock()])"
# One endless input, as closing a tf.data iterator can take longer than the steps.
ENDLESS = "tf.data.Dataset.from_tensors((x, x[:, :1])).repeat(), steps_per_epoch={}"
PEAK_OF_ONE_STEP = """
import numpy as np, tensorflow as tf
{}
model.fit(x, x[:, :1], batch_size=len(x), verbose=0)
print(tf.config.experimental.get_memory_info("GPU:0")["peak"] >> 20)
"""


def beside_python(scratch, spec, script, gpus=None, **options):
    driver = gpus and simulator.build(scratch / "driver")
    with contextlib.closing(Machine(scratch, driver, gpus)) as machine:
        machine.write("devices.yaml", spec)
        for name in ("ours.py", "theirs.py"):
            machine.write(name, START + script)
        return steady_seconds(machine, KEEP_MEMORY | (simulating() if gpus else {}), **options)


def watch(scratch):
    """Whole steps vary by more than watching adds. So that is timed on steps that only fetch, and then added."""
    model = DENSE.format(rows=128, inputs=256, width=256, depth=3)
    fetching = "model.train_function = lambda batches: (batches.get_next_as_optional(), {'loss': 0.0})[1]\n"
    times = []
    for name, script in (("real", model), ("empty", model + fetching)):
        (scratch / name).mkdir()
        times.append(beside_python(scratch / name, "", script + FIT.format(ENDLESS.format(200)), expected=""))
    pairs = [(real + ours - theirs, real) for (_, real), (ours, theirs) in zip(*times, strict=True)]
    report("200 small steps with the cost of watching / without", 1.01, pairs, "s")


def arrays(scratch):
    script = DENSE.format(rows=6400, inputs=8192, width=8, depth=1) + FIT.format("x, x[:, :1], batch_size=32")
    seconds = beside_python(scratch, "gpus: 1", script, [simulator.gpu_line(0)], expected="/GPU:0")
    report("an epoch over an array on the host, on a simulated GPU / plain Python", 1.05, seconds, "s")


def pieces(scratch):
    for name in ("cpu", "gpu"):
        (scratch / name).mkdir()
    script = DENSE.format(rows=16384, inputs=256, width=256, depth=8) + FIT.format(ENDLESS.format(1))
    seconds = beside_python(scratch / "cpu", "memory: {microbatch: 4}", script, expected="a batch's pieces")
    report("a step in four pieces / whole, in plain Python", 1.15, seconds, "s")
    machine = Machine(scratch / "gpu", simulator.build(scratch / "driver"), [simulator.gpu_line(0)])
    model = DENSE.format(rows=32768, inputs=8, width=1024, depth=8)
    job = machine.write("job.py", WHATEVER_THE_CHECK + PEAK_OF_ONE_STEP.format(model))
    whole, split = (
        int(machine.tflaunch("run", f"--set=memory.microbatch={count}", job, env=simulating(), check=True).stdout)
        for count in (1, 4)
    )
    print(f"peak MiB in four pieces, {split}, / whole, {whole}, on a simulated GPU: {split / whole:.2f}; at most 0.4")
