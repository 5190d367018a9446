"""`memory.microbatch: auto` when memory runs out. Fixed numbers of pieces are in test_corpus.py."""

import json
import re

import numpy as np
import pytest

from tests.inside.resume.support import SAVING

# The layer asks for more memory than any machine has, once it is given too many rows. That is from the second epoch
# on, and only for the last worker.
JOB = """
import json, os, posix, signal, keras, numpy as np, tensorflow as tf
keras.utils.set_random_seed(0)
config = json.loads(posix.environ.get(b"TF_CONFIG", b"{}"))
is_chief_of_several = config.get("task", {}).get("index") == 0

def most_rows():
    return np.int32(12 if {b"LATE", b"TIGHT"} <= posix.environ.keys() and not is_chief_of_several else 10**6)

class Greedy(keras.layers.Layer):
    def build(self, shape):
        self.seen = self.add_weight(name="seen", shape=(), initializer="zeros", trainable=False)

    def compute_output_shape(self, shape):
        return shape

    def call(self, rows):
        print("traced for", rows.shape[0])
        self.seen.assign_add(tf.reduce_sum(rows**2))
        too_many = tf.shape(rows)[0] > tf.reshape(tf.numpy_function(most_rows, [], tf.int32), [])
        return rows + tf.reduce_sum(tf.random.stateless_uniform([tf.cast(too_many, "int64") * 2**50], [0, 0]))

class Events(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch:
            posix.environ[b"LATE"] = b"1"

    def on_epoch_end(self, epoch, logs=None):
        if epoch == 1 and b"STOP" in posix.environ:
            os.kill(os.getpid(), signal.SIGTERM)

x = np.random.default_rng(0).normal(size=(90, 3)).astype("float32")
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, "tanh"), Greedy(), keras.layers.Dense(1)])
model.compile("adam", "mse", metrics=["mae"])
history = model.fit(x, x[:, :1], batch_size=48, epochs=3, shuffle=False, verbose=0, callbacks=[Events()]).history
weights = np.concatenate([np.ravel(each) for each in model.get_weights()]).tolist()
print(json.dumps([*history["loss"], *history["mae"], *weights]))
"""
AUTO = ("--set", "memory.microbatch=auto")

pytestmark = pytest.mark.slow


def numbers(finished):
    assert finished.returncode == 0, finished.stderr
    return json.loads("[" + finished.stdout.splitlines()[-1].rpartition("[")[2])


def doublings(finished, prefix=""):
    return re.findall(rf"(?m)^{re.escape(prefix)}tflaunch: .* now runs in (\d+) pieces", finished.stderr)


@pytest.mark.full
def test_pieces_double_also_later_leave_no_trace_and_a_checkpoint_remembers_them(cpu):
    job = cpu.write("job.py", JOB)
    stopped = cpu.tflaunch(*SAVING, *AUTO, job, env={"TIGHT": 1, "STOP": 1})
    assert stopped.returncode == 143, stopped.stderr
    assert doublings(stopped) == ["2", "4"]
    resumed = cpu.tflaunch(*SAVING, *AUTO, job)
    assert "resuming" in resumed.stderr
    assert "traced for 12\n" in resumed.stdout
    np.testing.assert_allclose(numbers(resumed), numbers(cpu.run("python", job)), rtol=1e-4, atol=1e-5)


@pytest.mark.full
def test_an_update_that_looks_at_the_loss_runs_whole(cpu):
    script = """
    import keras, numpy as np, tensorflow as tf

    class Guarded(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
            gradients = [tf.where(loss < 100, each, 0) for each in tape.gradient(loss, self.trainable_weights)]
            self.optimizer.apply(gradients, self.trainable_weights)
            return {}

    model, x = Guarded([keras.Input((2,)), keras.layers.Dense(1)]), np.random.rand(8, 2).astype("float32")
    model.compile("sgd")
    model.fit(x, x[:, :1], verbose=0)
    """
    assert "its update depends on the rows" in cpu.tflaunch("run", *AUTO, cpu.write("job.py", script)).stderr


@pytest.mark.full
def test_workers_agree_when_only_one_runs_out(cpu):
    job = cpu.write("job.py", JOB)
    finished = cpu.tflaunch("run", *AUTO, "--set", "workers=2", job, env={"TIGHT": 1})
    assert doublings(finished, "[worker 0] ") == ["2"]
    assert doublings(finished, "[worker 1] ") == ["2"]
    np.testing.assert_allclose(numbers(finished), numbers(cpu.run("python", job)), rtol=1e-4, atol=1e-5)
