"""What checkpoints cost: the pause and memory of a save, and the time to take a key and a fingerprint."""

import contextlib
import functools
import shutil

import numpy as np

from benchmarks.pairs import compare, report
from tests.support import Machine

SIZE_MIB = 500e6 / 2**20
PAIRS, STARTS = 7, 2
# Left to itself, glibc keeps freed memory by chance, which would count in the peak.
RETURN_MEMORY = {"MALLOC_MMAP_THRESHOLD_": 2**16}
# With `time`, it prints each epoch's pause and the seconds of a save_weights. Otherwise it prints its peak memory.
TRAINER = """
import glob, os, resource, sys, time
import keras, numpy as np

class Clock(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.ended = time.perf_counter()

    def on_epoch_begin(self, epoch, logs=None):
        if not epoch:
            return
        pause = time.perf_counter() - self.ended
        # Each epoch must save, so the last write has to end first.
        while os.path.exists("saved") and not glob.glob("saved/fit-*"):
            time.sleep(0.05)
        for path in glob.glob("saved/fit-*"):
            assert os.path.getsize(path) > 500e6
            os.remove(path)
        if "time" in sys.argv:
            start = time.perf_counter()
            model.save_weights("model.weights.h5")
            print(pause, time.perf_counter() - start, flush=True)
            os.remove("model.weights.h5")

# Frozen layers keep the steps short, and gradients out of the peak.
frozen = [keras.layers.Dense(2500, kernel_initializer="ones", trainable=False) for _ in range(20)]
model = keras.Sequential([keras.Input((2500,)), *frozen, keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(np.zeros((1, 2500)), np.zeros((1, 1)), epochs=int(sys.argv[1]), verbose=0, callbacks=[Clock()])
if "time" not in sys.argv:
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""


def save(scratch):
    with contextlib.closing(Machine(scratch, None, None)) as machine:
        machine.write("train.py", TRAINER)

        def figures(*arguments, env=None):
            # The trainer waits for each save only if this folder exists.
            shutil.rmtree(machine.dir / "saved", ignore_errors=True)
            finished = machine.tflaunch("run", *arguments, env=env, timeout=None)
            assert finished.returncode == 0, finished.stderr
            return [[float(figure) for figure in line.split()] for line in finished.stdout.splitlines()]

        def peak(*options):
            return figures(*options, "train.py", 3, env=RETURN_MEMORY)[0][0]

        saving = ("--set", "checkpoint.dir=saved")
        report("a save's pause / save_weights", 0.5, figures(*saving, "train.py", PAIRS + 1, "time"), "s")
        extra = [(peak(*saving) - peak(), SIZE_MIB) for _ in range(STARTS)]
        report("memory that saving adds / the variables", 1, extra, "MiB")


# Each prints the seconds from its first line to its first step, or to its end.
START = """
import time
start = time.monotonic()
import glob, sys, keras, numpy as np

class FirstStep(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        print(time.monotonic() - start)
        self.model.stop_training = True

def dense(width):
    model = keras.Sequential([keras.Input((width,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model
"""
SCRIPTS = {
    "array_job.py": """
x = np.random.default_rng(0).random((1_000_000, 100), "float32")
dense(100).fit(x, x[:, :1], verbose=0, callbacks=[FirstStep()])
""",
    "mobilenet_job.py": """
augment = [keras.layers.RandomFlip("horizontal"), keras.layers.RandomRotation(0.1), keras.layers.RandomZoom(0.1)]
base = keras.applications.MobileNetV2((32, 32, 3), alpha=0.35, include_top=False, weights=None, pooling="avg")
model = keras.Sequential([keras.Input((32, 32, 3)), *augment, base, keras.layers.Dense(3, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(np.zeros((96, 32, 32, 3), "float32"), np.zeros(96), batch_size=16, verbose=0, callbacks=[FirstStep()])
""",
    "files_job.py": """
x = np.stack([np.load(name) for name in sorted(glob.glob(f"rows/{sys.argv[1]}/*.npy"))])
dense(64).fit(x, x[:, :1], epochs=3, verbose=0)
print(time.monotonic() - start)
""",
    "fits_job.py": """
model = dense(4)
for number in range(int(sys.argv[1])):
    model.fit(np.full((4, 4), number), np.zeros((4, 1)), verbose=0)
print(time.monotonic() - start)
sys.exit(1)
""",
}
FILES, FITS, REUSE_PAIRS = 100_000, 100, 3


def reuse(scratch):
    with contextlib.closing(Machine(scratch, None, None)) as machine:
        for name, text in SCRIPTS.items():
            machine.write(name, START + text)
        for number in range(FILES):
            (folder := machine.dir / f"rows/{number % 10}").mkdir(parents=True, exist_ok=True)
            np.save(folder / f"{number}.npy", np.full(64, number / FILES, "float32"))

        def seconds(name, *arguments, saving=True, runs=1):
            shutil.rmtree(machine.dir / "saved", ignore_errors=True)
            command = "run", *(("--set", "checkpoint.dir=saved") if saving else ()), name
            return sum(float(machine.tflaunch(*command, *arguments, timeout=None).stdout) for _ in range(runs))

        def beside_none(title, goal, *job):
            compare(title, goal, lambda: seconds(*job), lambda: seconds(*job, saving=False), REUSE_PAIRS)

        beside_none("first step with a 400 MB array / without checkpoints", 1.2, "array_job.py")
        beside_none("first step of MobileNetV2 / without checkpoints", 1.2, "mobilenet_job.py")
        beside_none("a script that reads 100,000 files / without checkpoints", 1.05, "files_job.py", "*")
        compare(
            "100,000 files / 10,000", 10, lambda: seconds("files_job.py", "*"), lambda: seconds("files_job.py", 0), 2
        )
        many, few = (functools.partial(seconds, "fits_job.py", count, runs=2) for count in (FITS, FITS // 10))
        compare("100 fits and their rerun / 10", 10, many, few, 2)
