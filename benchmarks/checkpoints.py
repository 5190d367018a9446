"""How long a save pauses training with 500 MB of variables, beside `save_weights`, and the memory that it takes."""

import contextlib
import shutil

from benchmarks.pairs import report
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
