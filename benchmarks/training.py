"""A steady training step under tflaunch, beside the same settings written by hand."""

import contextlib
import statistics

from benchmarks.pairs import report
from tests.support import Machine

# Trains for one epoch each time it reads a line, and answers with that epoch's seconds and its peak memory.
TRAINER = """
import contextlib, resource, sys, time
import keras, numpy as np, tensorflow as tf
scope = contextlib.nullcontext()
{by_hand}
x, y = np.random.rand(640, 24, 24, 3).astype("float32"), np.random.randint(10, size=640)

class Clock(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if not sys.stdin.readline():
            sys.exit()
        self.start = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        print(time.perf_counter() - self.start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, flush=True)

with scope:
    convolutions = [keras.layers.Conv2D(width, 3, activation="relu") for width in (16, 32, 32)]
    head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(10)]
    model = keras.Sequential([keras.Input(x.shape[1:]), *convolutions, *head])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
model.fit(x, y, batch_size=64, epochs=10**6, verbose=0, callbacks=[Clock()])
"""
SCOPE_BY_HAND = """
processor = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(processor, [tf.config.LogicalDeviceConfiguration()] * 2)
scope = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope()
"""
# Left to itself, glibc keeps or returns freed memory by chance, which swings a step's time by half and the peak by a
# tenth. So both sides are told to keep it while they are timed, and to return it while their peak is taken.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": 2**30, "MALLOC_MMAP_THRESHOLD_": 2**25, "MALLOC_TOP_PAD_": 2**28}
RETURN_MEMORY = {"MALLOC_MMAP_THRESHOLD_": 2**16}
STARTS, WARM_UP, EPOCHS, BLOCK = 2, 2, 30, 6


def side_by_side(machine, by_hand, environ, epochs):
    """Pairs of (seconds, peak MiB), one for each epoch. Both processes stay alive and take turns."""
    sides = [
        machine.start("run", machine.write("ours.py", TRAINER.format(by_hand="")), env=environ),
        machine.spawn("python", machine.write("theirs.py", TRAINER.format(by_hand=by_hand)), env=environ),
    ]
    measured = []
    for number in range(WARM_UP + epochs):
        order = -1 if number % 2 else 1
        measured.append([epoch(side) for side in sides[::order]][::order])
    for side in sides:
        assert "sit idle" not in side.communicate()[1]
    return measured[WARM_UP:]


def epoch(process):
    print(file=process.stdin, flush=True)
    return [float(figure) for figure in process.stdout.readline().split()]


def compare_training(scratch, title, reach, spec, by_hand):
    seconds, peaks = [], []
    with contextlib.closing(Machine(scratch, None, None)) as machine:
        machine.write("devices.yaml", spec)
        for _ in range(STARTS):
            turns = [(ours[0], theirs[0]) for ours, theirs in side_by_side(machine, by_hand, KEEP_MEMORY, EPOCHS)]
            # Averaged over turns in both orders, so that going first or second cancels out.
            blocks = [turns[start : start + BLOCK] for start in range(0, EPOCHS, BLOCK)]
            seconds += [tuple(map(statistics.mean, zip(*block, strict=True))) for block in blocks]
            peaks += [(ours[1], theirs[1]) for ours, theirs in side_by_side(machine, by_hand, RETURN_MEMORY, 1)]
    report(f"ten steady steps / {title}", reach, seconds, "s")
    report(f"peak memory / {title}", 1.02, peaks, "MiB")


def mirrored(scratch):
    compare_training(scratch, "a hand-written scope", 1.02, "runtime: {cpu_devices: 2}", SCOPE_BY_HAND)
