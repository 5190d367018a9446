"""A model that plain Python frees is freed, whatever tflaunch does with it."""

import pytest

FOLDS = """
import gc, weakref, keras, numpy as np
x = np.random.default_rng(0).normal(size=(64, 8)).astype("float32")
finished = []
for fold in range(50):
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(x + fold, x[:, :1], verbose=0)
    finished.append(weakref.ref(model))
    del model
keras.backend.clear_session()
gc.collect()
print(sum(reference() is not None for reference in finished), "left")
"""
SAVED = ["--set=checkpoint.dir=saved", "--report=out"]


@pytest.mark.full
@pytest.mark.parametrize(
    "options",
    [[*SAVED, "--set=runtime.cpu_devices=2"], [*SAVED, "--set=workers=2"], ["--set=memory.microbatch=auto"]],
    ids=["replicas", "workers", "pieces"],
)
def test_over_fifty_folds(cpu, options):
    finished = cpu.tflaunch("run", *options, cpu.write("job.py", FOLDS), timeout=900)
    assert finished.returncode == 0, finished.stderr
    assert {line.split()[-2] for line in finished.stdout.splitlines()} == {"0"}
