"""A check that has passed is not made again for a step that traces the same, and it keeps no model alive."""

import pytest

pytestmark = pytest.mark.slow

FITS = """
import sys, weakref
import keras, numpy as np, tensorflow as tf
from tflaunch.inside.replicas.check.check import Check

checks, models, run = [], [], Check.run
Check.run = lambda *given: checks.append(1) or run(*given)

class Summing(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((self(data[0]) - data[1]) ** 2) / self.divisor()
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"total": loss}

def fit(width=2, divisor=lambda: 1):
    keras.utils.set_random_seed(0)
    x = np.random.normal(size=(18, 2)).astype("float32")
    model = Summing([keras.Input((2,)), keras.layers.Dense(width), keras.layers.Dense(1)])
    model.divisor = divisor
    model.compile(keras.optimizers.SGD(0.01))
    checks.clear()
    models.append(weakref.ref(model))
    total = model.fit(x, x[:, :1], batch_size=9, verbose=0, shuffle=False).history["total"][0]
    print(len(checks), f"{total:.4f}")

fit()
if sys.argv[1:]:
    fit()
    fit(width=3)
    # The same trace on one device, and another on the replicas.
    fit(width=3, divisor=lambda: tf.distribute.get_strategy().num_replicas_in_sync)
    keras.backend.clear_session()
    print(sum(each() is not None for each in models))
"""


def test_within_a_job_and_in_the_cache(cpu):
    cpu.write("devices.yaml", "runtime: {cpu_devices: 2, cache: cache}")
    cpu.write("fits.py", FITS)
    first = cpu.tflaunch("run", "fits.py", "all")
    (checked, total), again, wider, divided, alive = map(str.split, first.stdout.splitlines())
    assert checked == "1"
    assert again == ["0", total]
    assert wider[0] == "1"
    assert divided == wider
    assert alive == ["0"]
    assert "checking that 2 replicas get one device's numbers" in first.stderr
    assert cpu.tflaunch("run", "fits.py").stdout.split() == ["0", total]
