"""Which calls go to the replicas, and what is said of those that do not."""

import re

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.versions]


def test_each_fit_that_stays_on_one_device_has_a_notice_with_the_scripts_line(cpu):
    script = """
        import keras, numpy as np, tensorflow as tf
        def compiled(**options):
            model = keras.Sequential([keras.layers.Dense(1)])
            model.compile("sgd", "mse", **options)
            return model
        rows = np.ones((8, 1), "float32")
        for _ in range(2):
            compiled(run_eagerly=True).fit(rows, rows, verbose=0, epochs=2)
        weight = tf.Variable(1.0)
        @tf.function
        def step():
            with tf.GradientTape() as tape:
                loss = weight**2
            if loss > 0:
                weight.assign_sub(tape.gradient(loss, weight))
        step()
    """
    finished = cpu.tflaunch("run", "--set", "runtime.cpu_devices=2", cpu.write("job.py", script.lstrip("\n")))
    assert re.findall(r"warning: \S*job.py:(\d+): .*sit idle", finished.stderr) == ["8", "8", "15"], finished.stderr


@pytest.mark.full
@pytest.mark.versions(keras3=True)  # Keras 2 keeps to the state at `compile`.
def test_freezing_a_layer_without_compiling_again_gets_a_warning(cpu):
    script = """
        import keras, numpy as np, sys
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        for trainable in (True, True, False):
            model.layers[0].trainable = trainable
            print("trainable", trainable, file=sys.stderr)
            model.fit(np.ones((8, 1)), np.ones((8, 1)), verbose=0)
    """
    finished = cpu.tflaunch("run", "--set", "runtime.cpu_devices=2", cpu.write("job.py", script))
    assert ["call `compile` again" in part for part in finished.stderr.split("trainable False")] == [False, True]


@pytest.mark.full
def test_the_chief_alone_can_predict_on_its_replicas_and_a_small_call_stays_on_one_device(cpu):
    script = """
        import keras, numpy as np, tensorflow as tf, tflaunch
        seen = set()

        class Witness(keras.layers.Layer):
            def call(self, rows):
                seen.add(tf.distribute.get_strategy().num_replicas_in_sync)
                return rows * 2

        rows = np.arange(1001, dtype="float32")[:, None]
        model = keras.Sequential([keras.Input((1,)), Witness(), keras.layers.Dense(1, kernel_initializer="ones")])
        model.compile(keras.optimizers.SGD(0.0), "mae")
        model.fit(rows[:8], rows[:8], verbose=0)
        for count in (100, 1001) * tflaunch.is_chief():
            seen.clear()
            is_in_order = (model.predict(rows[:count], batch_size=300, verbose=0) == 2 * rows[:count]).all()
            loss = model.evaluate(rows[:count], rows[:count], batch_size=300, verbose=0)
            print(is_in_order, round(loss, 2), max(seen))
    """
    finished = cpu.tflaunch("run", "--set", "workers=2", "--set", "runtime.cpu_devices=2", cpu.write("job.py", script))
    assert re.findall(r"\] (.*)", finished.stdout) == ["True 49.5 1", "True 500.0 2"], finished.stderr
