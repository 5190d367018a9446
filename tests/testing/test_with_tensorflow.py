"""Seeds, devices and memory as real TensorFlow has them. The driver is simulated."""

import json
from xml.etree import ElementTree

import pytest

from tests.simulator import gpu_line

pytestmark = pytest.mark.slow

DRAWING = """
import json, random
import numpy as np, pytest, tensorflow as tf
from tensorflow import keras

AT_IMPORT = np.random.rand()

@pytest.fixture(scope="module")
def shared():
    return np.random.rand()

def draw(name, *more):
    layer = keras.layers.Dense(1)
    layer.build((1, 1))
    drawn = [random.random(), np.random.rand(), float(tf.random.uniform(())), layer.get_weights()[0].item()]
    drawn.append(np.random.default_rng().random())
    if hasattr(keras, "random"):
        drawn.append(float(keras.random.uniform(())))
    with open("draws", "a") as draws:
        print(json.dumps([name, drawn + [AT_IMPORT, *more]]), file=draws)

def test_first(shared):
    draw("first", shared)
    keras.utils.set_random_seed(5)

def test_second(shared):
    draw("second", shared)

@pytest.fixture
def own_seed():
    np.random.seed(1)

def test_own_seed_wins(own_seed):
    assert np.random.rand() == np.random.RandomState(1).rand()

@pytest.mark.gpus(2)
def test_two_logical_cpus():
    assert len(tf.config.list_logical_devices("CPU")) == 2
"""
LEAKING = """
import pytest, tensorflow as tf

KEPT = []

def taken(mib):
    return tf.zeros([mib, 2**18])

@pytest.fixture(scope="module")
def shared():
    return taken(16)

@pytest.fixture
def own():
    return taken(32)

def test_no_rounding(gpu_memory):
    taken(100)
    assert gpu_memory.peak_mib == 100

def test_tidy(shared, own, gpu_memory):
    taken(64)
    assert 96 <= gpu_memory.peak_mib < 97

def test_leaks():
    KEPT.append(taken(128))

def test_fails_holding_memory():
    held = taken(8)
    assert held is None

def test_small(gpu_memory):
    taken(4)
    assert 4 <= gpu_memory.peak_mib < 5

def test_runs_out():
    taken(450)

def test_counts():
    tf.math.bincount([1, 2], weights=[1.0, 2.0])

@pytest.mark.gpus(2)
def test_two():
    assert len(tf.config.list_logical_devices("GPU")) == 2
"""


@pytest.mark.parametrize("keras2", [False, pytest.param(True, marks=pytest.mark.full)], ids=["keras3", "keras2"])
def test_a_test_draws_the_same_alone_and_after_others_and_logical_cpus_count(cpu, pytester, run_tests, keras2):
    pytester.makepyfile(test_a="import numpy; numpy.random.rand()", test_drawing=DRAWING)
    cpu.env["TF_USE_LEGACY_KERAS"] = str(int(keras2))
    options = ["--set=runtime.seed=3", "--set=runtime.cpu_devices=2"]
    run_tests(cpu, options=options).assert_outcomes(passed=4)
    run_tests(cpu, "-n1", "test_drawing.py::test_second", options=options).assert_outcomes(passed=1)
    (_, first), (_, second), (_, alone) = map(json.loads, (pytester.path / "draws").read_text().splitlines())
    assert second == alone
    assert not set(first[:-2]) & set(second)


def test_each_tests_memory_is_its_own_and_a_failure_names_its_cause(machine, pytester, run_tests):
    m = machine([gpu_line(0), gpu_line(1)])
    pytester.makepyfile(test_gpu=LEAKING)
    options = ["--set=memory.limit=512", "--set=runtime.deterministic=true", "--report=out"]
    result = run_tests(m, "-n2", "--dist=loadfile", "--junitxml=junit.xml", options=options, FAKEGPU_IDLE_KERNELS="1")
    result.assert_outcomes(passed=5, failed=3)
    result.stdout.fnmatch_lines(["Earlier tests of this process left*", "* 128 MiB  test_gpu.py::test_leaks"])
    result.stdout.fnmatch_lines(["*Bincount has no deterministic kernel on a GPU", "*runtime.deterministic: false*"])
    highest = ["*highest peaks*", "* 128 MiB  test_gpu.py::test_leaks", "* 100 MiB  test_gpu.py::test_no_rounding"]
    result.stdout.fnmatch_lines(highest, consecutive=True)
    result.stdout.fnmatch_lines(["*left behind*", "* 128 MiB  test_gpu.py::test_leaks", "=*"], consecutive=True)
    leaks = ElementTree.parse(pytester.path / "junit.xml").find(".//testcase[@name='test_leaks']")
    properties = {each.get("name"): each.get("value") for each in leaks.iter("property")}
    assert properties == {"gpu_peak_mib": "128.0", "gpu_left_mib": "128.0"}
    tests = json.loads((pytester.path / "out/run.json").read_text())["tests"]
    assert {"name": "test_gpu.py::test_tidy", "peak_mib": 96.0, "left_mib": 0.0} in tests
