"""Training on two logical CPUs under tflaunch, beside a strategy written by hand."""

import contextlib
import statistics

from benchmarks.pairs import report
from tests import simulator
from tests.inside.replicas.test_on_gpus import gpu_figures
from tests.support import Machine

# Each trainer runs one epoch for each line that it reads, and answers with that epoch's seconds and its peak memory.
START = """
import time
started = time.perf_counter()
import contextlib, resource, sys
import keras, numpy as np, tensorflow as tf
scope = contextlib.nullcontext()

class Clock(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if not sys.stdin.readline():
            sys.exit()
        self.start = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        print(time.perf_counter() - self.start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, flush=True)
"""
SCOPE_BY_HAND = """
processor = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(processor, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
scope = strategy.scope()
"""
CONVOLUTIONS = """
x, y = np.random.rand(640, 24, 24, 3).astype("float32"), np.random.randint(10, size=640)
with scope:
    convolutions = [keras.layers.Conv2D(width, 3, activation="relu") for width in (16, 32, 32)]
    head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(10)]
    model = keras.Sequential([keras.Input(x.shape[1:]), *convolutions, *head])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
model.fit(x, y, batch_size=64, epochs=10**6, verbose=0, callbacks=[Clock()])
"""
TINY = """
x = np.random.rand(32 * 1024, 8).astype("float32")
dataset = tf.data.Dataset.from_tensor_slices((x, x[:, :1])).batch(32).cache().repeat()
with scope:
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8), keras.layers.Dense(1)])
    model.compile("sgd", "mse", steps_per_execution=32)
"""
TINY_FIT = "model.fit(dataset, steps_per_epoch=1024, epochs=10**6, verbose=0, callbacks=[Clock()])"
TINY_LOOP = """
with strategy.scope():
    mean = keras.metrics.Mean()
    model.optimizer.build(model.trainable_weights)

def step(rows, targets):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum((model(rows) - targets) ** 2) / 32
    model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    mean.update_state(loss)

@tf.function
def execution(batches):
    for _ in tf.range(32):
        strategy.run(step, next(batches))

batches, clock = iter(strategy.experimental_distribute_dataset(dataset)), Clock()
while True:
    clock.on_epoch_begin(0)
    for _ in range(32):
        execution(batches)
    clock.on_epoch_end(0)
"""
# One endless input for both sides, as closing a tf.data iterator can take longer than ten steps.
COMPILED = CONVOLUTIONS.partition("model.fit")[0].replace('metrics=["accuracy"]', "jit_compile=True")
COMPILED += "dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(64, drop_remainder=True).repeat()\n"
COMPILED_FIT = COMPILED + "model.fit(dataset, steps_per_epoch=10, epochs=10**6, verbose=0, callbacks=[Clock()])"
COMPILED_LOOP = (
    COMPILED.replace("with scope:", "if True:")
    + """
# Each replica has a model of its own, as XLA cannot compile the update of a mirrored variable.
replicas = []
for device in ("CPU:0", "CPU:1"):
    with tf.device(device):
        copy, optimizer = keras.models.clone_model(model), keras.optimizers.Adam()
        optimizer.build(copy.trainable_weights)

    def gradients(rows, targets, copy=copy):
        with tf.GradientTape() as tape:
            loss = model.loss(targets, copy(rows, training=True)) / 2
        return loss, tape.gradient(loss, copy.trainable_weights)

    replicas.append((device, tf.function(gradients, jit_compile=True), tf.function(optimizer.apply, jit_compile=True)))

@tf.function
def step(rows, targets):
    results = []
    for (device, gradients, _), part in zip(replicas, (slice(32), slice(32, 64))):
        with tf.device(device):
            results.append(gradients(rows[part], targets[part]))
    total = tf.nest.map_structure(tf.add, *results)
    for device, _, update in replicas:
        with tf.device(device):
            update(total[1])
    return total[0]

batches, clock = iter(dataset), Clock()
while True:
    clock.on_epoch_begin(0)
    for _ in range(10):
        float(step(*next(batches)))
    clock.on_epoch_end(0)
"""
)
ONE_STEP = """
x, y = np.random.rand(32, 32, 32, 3).astype("float32"), np.random.randint(10, size=32)
with scope:
    model = keras.applications.MobileNet((32, 32, 3), weights=None, classes=10)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x, y, verbose=0)
print(time.perf_counter() - started)
"""
# Left to itself, glibc keeps or returns freed memory by chance, which swings a step's time by half. So both sides are
# told to keep it while they are timed.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": 2**30, "MALLOC_MMAP_THRESHOLD_": 2**25, "MALLOC_TOP_PAD_": 2**28}
STARTS, WARM_UP, EPOCHS, BLOCK, PAIRS, CHECK_PAIRS = 2, 2, 20, 4, 5, 3


@contextlib.contextmanager
def machine_with(scratch, ours, theirs):
    with contextlib.closing(Machine(scratch, None, None)) as machine:
        machine.write("devices.yaml", "runtime: {cpu_devices: 2}")
        machine.write("ours.py", START + ours)
        machine.write("theirs.py", START + SCOPE_BY_HAND + theirs)
        yield machine


def side_by_side(machine, environ, epochs, expected="runs on 2 replicas"):
    """Pairs of (seconds, peak MiB), one for each epoch. Both processes stay alive and take turns."""
    sides = [machine.start("run", "ours.py", env=environ), machine.spawn("python", "theirs.py", env=environ)]
    measured = []
    for number in range(WARM_UP + epochs):
        order = -1 if number % 2 else 1
        measured.append([epoch(side) for side in sides[::order]][::order])
    said, _ = (side.communicate()[1] for side in sides)
    assert expected in said, said
    return measured[WARM_UP:]


def epoch(process):
    print(file=process.stdin, flush=True)
    return [float(figure) for figure in process.stdout.readline().split()]


def steady_seconds(machine, environ=KEEP_MEMORY, **options):
    seconds = []
    for _ in range(STARTS):
        turns = [(ours[0], theirs[0]) for ours, theirs in side_by_side(machine, environ, EPOCHS, **options)]
        # Averaged over turns in both orders, so that going first or second cancels out.
        blocks = [turns[start : start + BLOCK] for start in range(0, EPOCHS, BLOCK)]
        seconds += [tuple(map(statistics.mean, zip(*block, strict=True))) for block in blocks]
    return seconds


def mirrored(scratch):
    with machine_with(scratch, CONVOLUTIONS, CONVOLUTIONS) as machine:
        report("ten steady steps / a hand-written scope", 1.02, steady_seconds(machine), "s")
        peaks = [(ours[1], theirs[1]) for _ in range(PAIRS) for ours, theirs in side_by_side(machine, {}, 3)[-1:]]
        report("peak memory / a hand-written scope", 1.05, peaks, "MiB")


def compiled(scratch):
    with machine_with(scratch, COMPILED_FIT, COMPILED_LOOP) as machine:
        report("ten compiled steps / a hand-written compiled loop", 1.05, steady_seconds(machine), "s")


def second_gpu(scratch):
    machine = Machine(scratch, simulator.build(scratch / "driver"), [simulator.gpu_line(n) for n in range(2)])
    one = gpu_figures(machine, "mixed_float16", "--gpus=count=1")
    two = gpu_figures(machine, "mixed_float16", "--set=strategy=mirrored")
    ratio, launched = max(two["peaks"]) / one["peaks"][0], max(two["launched"])
    print(f"peak MiB on two simulated GPUs, {two['peaks']}, / on one, {one['peaks'][0]}: {ratio:.2f}; at most 0.65")
    print(f"operations that one of two GPUs launches in a step: {launched}; under 30")


def tiny(scratch):
    with machine_with(scratch, TINY + TINY_FIT, TINY + TINY_LOOP) as machine:
        report("1024 tiny steps / a hand-written loop", 1.25, steady_seconds(machine), "s")


def check(scratch):
    """Batch norm is per replica, as it is in the scope. The second run of each pair finds the first one's check."""
    measured = {"": [], " with the check in runtime.cache": []}
    with machine_with(scratch, ONE_STEP, ONE_STEP) as machine:

        def seconds(*command):
            finished = machine.run(*command, timeout=600, check=True)
            assert ("runs on 2 replicas" in finished.stderr) == (command[0] == "tflaunch"), finished.stderr
            return float(finished.stdout)

        for number in range(CHECK_PAIRS):
            ours = (
                "tflaunch",
                "run",
                "--set=strategy.batch_norm=per_replica",
                f"--set=runtime.cache={number}",
                "ours.py",
            )
            first, theirs, second = seconds(*ours), seconds("python", "theirs.py"), seconds(*ours)
            for pairs, took in zip(measured.values(), (first, second), strict=True):
                pairs.append((took, theirs))
    for (case, pairs), reach in zip(measured.items(), (1.5, 1.1), strict=True):
        report(f"from the script's start to the first step's end{case} / a hand-written scope", reach, pairs, "s")
