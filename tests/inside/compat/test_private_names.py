"""Each private name of TensorFlow and Keras exists, and is listed in the one place for them."""

import ast
import ctypes
import importlib.metadata
import sysconfig
import tomllib
from pathlib import Path

import pytest

from tests.support import ROOT
from tflaunch.inside import private

NAMES = {
    key: value for key, value in vars(private).items() if isinstance(value, private.Name)
} | private.CALLBACK_EVENTS
ATTRIBUTES = [(owner, name) for owner, names in private.ATTRIBUTES.items() for name in names]
SOURCES = [path for path in (ROOT / "src/tflaunch/inside").rglob("*.py") if path.name != "private.py"]
OF_THE_STANDARD_LIBRARY = {"_replace", "_asdict", "_fields", "_exit", "_getframe"}


@pytest.fixture(scope="module")
def live():
    import keras
    import numpy as np
    import tensorflow as tf
    from keras.src.backend.tensorflow.trainer import TFEpochIterator
    from tensorflow.python.distribute.values import PerReplicaSpec

    tf.config.set_visible_devices([], "GPU")
    tf.random.set_seed(0)
    rows = np.ones((2, 1))
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse", metrics=["mae"])
    model.train_on_batch(rows, rows)
    return {
        "context": private.CURRENT_CONTEXT.get()(),
        "model": model,
        "compile_loss": model._compile_loss,
        "compile_metrics": model._compile_metrics,
        "loss": keras.losses.BinaryCrossentropy(),
        "metric": keras.metrics.MeanAbsoluteError(),
        "optimizer": model.optimizer,
        "keras_variable": model.weights[0],
        "probabilities": keras.activations.softmax(tf.ones((1, 2))),
        "per_replica_spec": PerReplicaSpec(tf.TensorSpec(())),
        "monitoring_callback": keras.callbacks.EarlyStopping(),
        "epoch_iterator": TFEpochIterator(x=rows, distribute_strategy=tf.distribute.get_strategy()),
    }


@pytest.mark.parametrize("key", NAMES)
def test_name(key):
    found = NAMES[key].get()
    assert callable(found) or isinstance(found, property)


@pytest.mark.parametrize(("owner", "name"), ATTRIBUTES)
def test_attribute(live, owner, name):
    assert hasattr(live[owner], name)


def test_mirror_link(live):
    import tensorflow as tf

    part = tf.Variable(1.0)
    mirror = private.MIRRORED_VARIABLE.get()(tf.distribute.get_strategy(), [part], tf.VariableAggregation.NONE)
    assert getattr(part.handle, private.MIRROR_LINK)() is mirror


def test_log_level_symbol(live):
    library = ctypes.CDLL(Path(sysconfig.get_path("platlib"), "tensorflow", private.FRAMEWORK_LIBRARY))
    assert hasattr(library, private.SET_LOG_LEVEL_SYMBOL)


def test_the_code_uses_exactly_the_listed_names():
    used, text = set(), ""
    for path in SOURCES:
        text += path.read_text()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                used.add(node.attr)
            elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
                used.add(node.args[1].value if isinstance(node.args[1], ast.Constant) else "")
            elif isinstance(node, ast.ImportFrom):
                assert not node.module.startswith(("tensorflow.", "keras.")), path
    underscored = {name for name in used if name.startswith("_") and not name.startswith("__")}
    assert underscored - OF_THE_STANDARD_LIBRARY == {name for _, name in ATTRIBUTES}
    assert [key for key in NAMES if key.isupper() and f"private.{key}" not in text] == []


@pytest.mark.parametrize("name", private.SUPPORTED)
def test_the_range_is_the_one_that_is_required_and_tested(name):
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    major, minor = private.SUPPORTED[name].split(".")
    assert f"{name}>={major}.{minor},<{major}.{int(minor) + 1}" in required
    assert private.is_supported(name, importlib.metadata.version(name))


def test_outside_the_range_visibility_and_growth_work_and_a_limit_is_refused(machine):
    mixed = machine("mixed4")
    # The real TensorFlow, under the label of another release.
    (mixed.dir / "site/tensorflow-2.99.0.dist-info").mkdir(parents=True)
    (mixed.dir / "site/tensorflow").symlink_to(Path(sysconfig.get_path("platlib"), "tensorflow"))
    mixed.write("job.py", "import tensorflow as tf; tf.identity([1.0, 2.0])")
    refused = mixed.tflaunch(
        "run", "--gpus", "device=2", "--set", "memory.limit=1GiB", "job.py", env={"PYTHONPATH": "site"}
    )
    assert (refused.returncode, mixed.contexts()) == (78, set())
    assert "memory.limit cannot work with tensorflow 2.99.0" in refused.stderr
    finished = mixed.tflaunch("run", "--gpus", "device=2", "job.py", env={"PYTHONPATH": "site"})
    assert (finished.returncode, mixed.contexts()) == (0, {2}), finished.stderr
    assert 0 < mixed.taken_mib(2) < 16
