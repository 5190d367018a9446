"""Unedited scripts give plain Python's numbers on two logical CPUs and on two workers."""

import json

import numpy as np
import pytest

from tests.support import ROOT, Machine

ON_ONE_DEVICE = {
    "own_train_step": "its own train_step",
    "own_step_with_own_update": "its own train_step",
    "own_compute_loss": "its own compute_loss",
    "added_loss": "adds a loss",
    "counting_layer": "declares no aggregation",
    "stateful_rnn": "keeps a state for each row",
    "fixed_batch_size": "its step fails on the replicas",
    "fixed_batch_size_at_run_time": "its step fails on the replicas",
    "noisy_optimizer": "each replica updates",
    "run_eagerly": "runs eagerly",
    "own_train_function": "its own train_function",
    "tape_loop": "this training step has no strategy",
    "v1_session": "a v1 session",
}
WHEN_NAMED = ["own_train_step", "own_step_with_own_update", "own_compute_loss", "added_loss"]
TRIED_AND_UNDONE = ["fixed_batch_size_at_run_time", "noisy_optimizer"]
ONE_MACHINE_ONLY = ["own_strategy", "two_threads_at_once"]
EVERY_SCRIPT = sorted(path.stem for path in (ROOT / "tests/corpus").glob("*.py") if path.stem != "common")
DISTRIBUTED = [name for name in EVERY_SCRIPT if name not in [*ON_ONE_DEVICE, *ONE_MACHINE_ONLY]]
# Until these releases of Keras, the script would get other numbers on replicas.
DISTRIBUTED_SINCE = {"activity_regularizer": (3, 14), "steps_per_execution": (3, 7)}
# What differs most between releases of Keras.
SAMPLE = ["functional_inputs_and_outputs", "masked_sequences", "mixed_float16", "counting_layer", *DISTRIBUTED_SINCE]
# Half precision has three digits, and sums in another order on two replicas.
TOLERANCE = {"mixed_float16": 5e-3}
TWO_DEVICES = ["tflaunch", "run", "--set", "runtime.cpu_devices=2"]

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("corpus"), pytest.mark.versions(keras3=True)]


def run_corpus(folders, release, names, *launcher):
    machine = release.use_on(Machine(folders.mktemp("corpus"), None, None))
    command = [*launcher, ROOT / "tests/corpus_runner.py", machine.dir, *names]
    # One script calls tflaunch.strategy(), also under a plain Python that has no tflaunch installed.
    path = ":".join(filter(None, [machine.env.get("PYTHONPATH"), str(ROOT / "src")]))
    finished = machine.run(*command, timeout=1500, env={"PYTHONPATH": path} if launcher == ("python",) else None)
    assert finished.returncode == 0, finished.stderr[-4000:]
    records = {path.stem: json.loads(path.read_text()) for path in machine.dir.glob("*.json")}
    chiefs_lines = "\n".join(line for line in finished.stderr.splitlines() if not line.startswith("[worker 1]"))
    for section in chiefs_lines.split("==== ")[1:]:
        records.get(f"{section.split()[0]}.0", {})["said"] = section
    return records


@pytest.fixture(scope="module")
def alone(tmp_path_factory, release):
    return run_corpus(tmp_path_factory, release, EVERY_SCRIPT, "python")


@pytest.fixture(scope="module")
def two_devices(tmp_path_factory, release):
    return run_corpus(tmp_path_factory, release, EVERY_SCRIPT, *TWO_DEVICES)


@pytest.fixture(scope="module")
def three_devices_named(tmp_path_factory, release):
    launcher = ["tflaunch", "run", "--set", "runtime.cpu_devices=3", "--set", "strategy=mirrored"]
    return run_corpus(tmp_path_factory, release, WHEN_NAMED, *launcher)


@pytest.fixture(scope="module")
def two_workers(tmp_path_factory, release):
    launcher = ["tflaunch", "run", "--set", "workers=2", "--set", "strategy=multi_worker"]
    names = [name for name in DISTRIBUTED + WHEN_NAMED if not is_too_old(release, name)]
    return run_corpus(tmp_path_factory, release, names, *launcher)


def is_too_old(release, name):
    return release.keras_release < DISTRIBUTED_SINCE.get(name, ())


def assert_same_numbers(name, record, reference):
    assert "error" not in reference, reference["error"]
    assert "error" not in record, record["error"]
    assert record["results"].keys() == reference["results"].keys()
    for key, expected in reference["results"].items():
        assert np.isfinite(record["results"][key]).all(), key
        if name != "batch_norm_and_dropout":
            tolerance = TOLERANCE.get(name, 1e-4)
            np.testing.assert_allclose(record["results"][key], expected, rtol=0, atol=tolerance, err_msg=key)


def assert_all_ran(calls, count):
    assert calls.keys() == {f"{replica} of {count}" for replica in range(count)}
    assert len(set(calls.values())) == 1


def assert_right_on_two_devices(release, name, record, reference):
    assert_same_numbers(name, record, reference)
    if is_too_old(release, name):
        assert ("upgrade Keras" in record["said"], record["replicas"]) == (True, {})
    elif name in ON_ONE_DEVICE:
        (notice,) = [line for line in record["said"].splitlines() if "sit idle" in line]
        assert ON_ONE_DEVICE[name] in notice
        assert "to use them" in notice
        # The step that is tried and undone is the only one that the replicas may have begun.
        assert max(record["replicas"].values(), default=0) <= (2 if name in TRIED_AND_UNDONE else 0)
    else:
        assert "one device and" not in record["said"]
        assert_all_ran(record["replicas"], 2)


@pytest.mark.parametrize("name", [*DISTRIBUTED, *ON_ONE_DEVICE])
def test_on_two_devices_or_on_one_with_the_reason(name, alone, two_devices, release):
    assert_right_on_two_devices(release, name, two_devices[f"{name}.0"], alone[f"{name}.0"])


@pytest.mark.versions(keras3=True, sample=True, every_keras=True, newest=False)
def test_a_sample_on_an_older_keras(tmp_path_factory, release):
    plain, replicas = (run_corpus(tmp_path_factory, release, SAMPLE, *start) for start in (["python"], TWO_DEVICES))
    for name in SAMPLE:
        assert_right_on_two_devices(release, name, replicas[f"{name}.0"], plain[f"{name}.0"])


@pytest.mark.parametrize("name", DISTRIBUTED + WHEN_NAMED)
def test_on_two_workers(name, alone, two_workers, release, cpu):
    if is_too_old(release, name):
        refused = cpu.tflaunch("run", "--set", "workers=2", ROOT / f"tests/corpus/{name}.py")
        assert (refused.returncode, "upgrade Keras" in refused.stderr) == (78, True)
        return
    chief, other = two_workers[f"{name}.0"], two_workers[f"{name}.1"]
    assert_same_numbers(name, chief, alone[f"{name}.0"])
    assert other["results"] == chief["results"]
    assert_all_ran(chief["replicas"] | other["replicas"], 2)


@pytest.mark.parametrize("name", WHEN_NAMED)
def test_naming_the_strategy_distributes_a_models_own_code(name, alone, three_devices_named):
    record = three_devices_named[f"{name}.0"]
    assert_same_numbers(name, record, alone[f"{name}.0"])
    assert_all_ran(record["replicas"], 3)


def test_every_step_of_every_fit_in_a_tuning_loop_is_on_both_replicas(two_devices):
    fits, epochs, steps, dense_layers = 2, 2, 3, 2
    assert set(two_devices["tuning_loop.0"]["replicas"].values()) == {fits * epochs * steps * dense_layers}


def test_validation_is_on_both_replicas(two_devices):
    epochs, training_steps, validation_steps, dense_layers = 2, 3, 1, 2
    calls = two_devices["sequential_with_validation.0"]["replicas"]
    assert set(calls.values()) == {epochs * (training_steps + validation_steps) * dense_layers}


def test_a_scripts_own_strategy_is_left_alone(alone, two_devices):
    record = two_devices["own_strategy.0"]
    assert record["results"] == alone["own_strategy.0"]["results"]
    assert_all_ran(record["replicas"], 3)
    assert "tflaunch" not in record["said"]


def test_of_two_fits_at_once_one_has_the_replicas(alone, two_devices):
    record = two_devices["two_threads_at_once.0"]
    assert_same_numbers("two_threads_at_once", record, alone["two_threads_at_once.0"])
    assert_all_ran(record["replicas"], 2)
    assert "another thread's fit has the replicas" in record["said"]


def test_layers_that_act_per_replica_are_named(two_devices):
    assert "BatchNormalization, Dropout: acts per replica" in two_devices["batch_norm_and_dropout.0"]["said"]
    assert "per replica" not in two_devices["synchronized_batch_norm.0"]["said"]
    assert "per replica" not in two_devices["masked_sequences.0"]["said"]
