"""Unedited scripts give plain Python's numbers on two logical CPUs and on two workers, or a notice says why not."""

import json
import re

import numpy as np
import pytest

from tests.support import ROOT, Machine

ON_ONE_DEVICE = {
    "contrastive_step": "in a check of the step, the gradient of",
    "layer_that_mixes_rows": "in a check of the step, the gradient of",
    "hard_example_mining": "in a check of the step, the gradient of",
    "scaled_by_the_batchs_maximum": "in a check of the step, the gradient of",
    "mixes_rows_after_a_warm_up": "after 16 steps",
    "noise_in_a_step_that_mixes_rows": "in a check of the step, the gradient of",
    "stateful_rnn": "keeps a state for each row",
    "fixed_batch_size": "its step fails on the replicas",
    "fixed_batch_size_at_run_time": "its step fails on the replicas",
    "noisy_optimizer": "each replica updates",
    "run_eagerly": "runs eagerly",
    "own_train_function": "its own train_function",
    "tape_loop": "this training step has no strategy",
    "v1_session": "a v1 session",
}
# These are distributed, and have this warning. Any other has none.
WARNINGS = {
    **dict.fromkeys(["batch_norm_and_dropout", "variational_autoencoder"], "Dropout: acts per replica"),
    "jit_compiled_rnn_before_a_gather": "other loop in the train step runs without XLA",
    "metrics_outside_the_model": "the logged outliers was zero",
    "metric_of_a_whole_batch_in_an_own_step": "the logged spread differs",
}
# Their random numbers and batch statistics differ on the replicas, so each result is compared as a whole.
NOISY = ["batch_norm_and_dropout", "variational_autoencoder"]
# Gradients that are summed, not averaged, would be off by 1, and one replica's share alone by 0.5.
NOISE = 0.3
# Half precision has three digits, and sums in another order on two replicas.
TOLERANCE = {"mixed_float16": 5e-3, "weights_of_several_dtypes": 5e-3}
APART = ["common", "random_model", "own_strategy", "two_threads_at_once"]
SCRIPTS = sorted(path.stem for path in (ROOT / "tests/corpus").glob("*.py") if path.stem not in APART)
DISTRIBUTED = [name for name in SCRIPTS if name not in ON_ONE_DEVICE]
# Before these releases of Keras, the script fails under plain Python.
NEEDS_KERAS = {
    **dict.fromkeys(["clipping_and_averaging", "flat_output_with_sample_weights", "gradient_accumulation"], (3,)),
    **dict.fromkeys(["built_in_callbacks", "noisy_optimizer", "text", "wrong_input_then_right"], (3,)),
    **dict.fromkeys(["fixed_batch_size", "fixed_batch_size_at_run_time"], (2, 13)),
    **dict.fromkeys(["jit_compiled", "loop_with_the_jobs_strategy", "save_load_and_go_on"], (2, 13)),
    **dict.fromkeys(["synchronized_batch_norm", "synchronized_batch_norm_after_a_mask"], (2, 13)),
}
OWN_CODE = ["own_train_step", "own_step_with_own_update", "own_compute_loss", "added_loss"]
ON_WORKERS_IN_CI = [
    *("callbacks_that_write_by_any_means", "functional_inputs_and_outputs", "last_batch_of_one_row"),
    *("masked_sequences", "jit_compiled_with_several_exchanges", "sequential_with_validation"),
    *("batch_norm_on_few_rows", "text_of_any_length"),
]
# What differs most between releases of Keras.
ON_OLDER_RELEASES_IN_CI = [
    "masked_sequences",
    "mixed_float16",
    "activity_regularizer",
    "jit_compiled_with_several_exchanges",
]
# CI runs the others. These are near kin of one of those.
LEFT_TO_THE_FULL_RUN = [
    *("activity_regularizer", "added_loss", "built_in_callbacks", "callbacks_that_use_the_model", "counting_layer"),
    *("dataset_with_class_weights", "endless_generator", "fit_in_a_thread", "fixed_batch_size", "hard_example_mining"),
    *("flat_output_with_sample_weights", "jit_compiled_gradient_of_an_output", "jit_compiled_rnn", "text"),
    *("jit_compiled_with_masks_and_penalties", "loop_of_short_fits", "metric_of_a_whole_batch_in_an_own_step"),
    *("noise_in_a_step_that_mixes_rows", "saturated_classifiers", "scaled_by_the_batchs_maximum", "summed_loss"),
    *("synchronized_batch_norm", "variational_autoencoder", "wrapped_train_function", "shared_and_frozen_layers"),
    *("jit_compiled_rnn_before_a_gather", "gradient_accumulation", "save_load_and_go_on", "subclassed_unbuilt"),
]
# Under memory.microbatch, these run whole for this reason, among others. So do all that stay on one device.
NOT_IN_PIECES = {
    "own_train_step": "uses the weights again after it has updated them",
    "own_step_with_own_update": "changes weights in another way",
    "batch_norm_on_few_rows": "batch norm would act on each piece alone",
    "functional_inputs_and_outputs": "several losses",
    "contrastive_step": "in pieces differs from the whole batch's",
    "text_of_any_length": "padding to the longest row",
}
IN_PIECES_IN_CI = ["sequential_with_validation", "added_losses_of_each_kind", "mixed_float16", "jit_compiled"]
TWO_DEVICES = ["tflaunch", "run", "--set", "runtime.cpu_devices=2"]

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("corpus"), pytest.mark.versions]


def run_corpus(folders, release, names, *launcher, **env):
    machine = release.use_on(Machine(folders.mktemp("corpus"), None, None))
    command = [*launcher, ROOT / "tests/corpus_runner.py", machine.dir, *names]
    if launcher == ("python",):  # One script calls tflaunch.strategy(), also where tflaunch is not installed.
        env["PYTHONPATH"] = ":".join(filter(None, [machine.env.get("PYTHONPATH"), str(ROOT / "src")]))
    finished = machine.run(*command, timeout=2400, env=env)
    assert finished.returncode == 0, finished.stderr[-4000:]
    records = {path.stem.removesuffix(".0"): json.loads(path.read_text()) for path in machine.dir.glob("*.json")}
    chiefs_lines = "\n".join(line for line in finished.stderr.splitlines() if not line.startswith("[worker 1]"))
    for section in chiefs_lines.split("==== ")[1:]:
        records.get(section.split()[0], {})["said"] = section
    return records


def is_runnable(release, name):
    return release.keras_release >= NEEDS_KERAS.get(name, ())


def stays_on_one_device(release, name):
    """The reason, if this release cannot distribute a script that the newest can."""
    if name == "steps_per_execution" and (3,) <= release.keras_release < (3, 7):
        return "upgrade Keras"
    return "ignore_class" if name == "rarely_ignored_class" and release.keras_release < (3,) else None


def wanted(request, release):
    """The scripts that the selected tests need from this fixture. One process runs them all."""
    tests = [item for item in request.session.items if item.path == request.path]
    given = [item.callspec.params for item in tests if request.fixturename in item.fixturenames]
    return sorted({each["name"] for each in given if each["release"] == release and is_runnable(release, each["name"])})


@pytest.fixture(autouse=True)
def skip_what_this_keras_lacks(request, release):
    if not is_runnable(release, request.node.callspec.params.get("name")):
        pytest.skip("the script needs a later Keras")


@pytest.fixture(scope="module")
def alone(request, tmp_path_factory, release):
    return run_corpus(tmp_path_factory, release, wanted(request, release), "python")


@pytest.fixture(scope="module")
def two_devices(request, tmp_path_factory, release):
    return run_corpus(tmp_path_factory, release, wanted(request, release), *TWO_DEVICES)


@pytest.fixture(scope="module")
def three_devices_named(request, tmp_path_factory, release):
    launcher = ["tflaunch", "run", "--set", "runtime.cpu_devices=3", "--set", "strategy=mirrored"]
    return run_corpus(tmp_path_factory, release, wanted(request, release), *launcher)


@pytest.fixture(scope="module")
def two_workers(request, tmp_path_factory, release):
    return run_corpus(tmp_path_factory, release, wanted(request, release), "tflaunch", "run", "--set", "workers=2")


def in_pieces(*settings):
    @pytest.fixture(scope="module")
    def records(request, tmp_path_factory, release):
        launcher = ["tflaunch", "run", *(f"--set={each}" for each in settings)]
        return run_corpus(tmp_path_factory, release, wanted(request, release), *launcher)

    return records


three_pieces, auto_pieces = in_pieces("memory.microbatch=3"), in_pieces("memory.microbatch=auto")
pieces_on_two_devices = in_pieces("memory.microbatch=2", "runtime.cpu_devices=2")


def assert_same_numbers(name, record, reference):
    assert "error" not in reference, reference["error"]
    assert "error" not in record, record["error"]
    assert record["results"].keys() == reference["results"].keys()
    for key, expected in reference["results"].items():
        assert np.isfinite(record["results"][key]).all(), key
        message = f"{name}: {key}"
        if name in NOISY:
            distance = np.linalg.norm(np.subtract(record["results"][key], expected))
            assert distance < NOISE * np.linalg.norm(expected), message
        else:
            tolerance = TOLERANCE.get(name, 1e-4)
            np.testing.assert_allclose(record["results"][key], expected, rtol=1e-5, atol=tolerance, err_msg=message)


def assert_all_ran(name, count, *records):
    replicas = {f"{replica} of {count}" for replica in range(count)}
    if name.startswith("jit_compiled"):
        assert {each for record in records for each in record["compiled"]} == replicas
        return
    calls = {replica: times for record in records for replica, times in record["replicas"].items()}
    assert calls.keys() == replicas, records[0]["said"]
    assert len(set(calls.values())) == 1, records[0]["said"]


def assert_right_on_two_devices(release, name, record, reference):
    assert_same_numbers(name, record, reference)
    notices = [line for line in record["said"].splitlines() if line.startswith("tflaunch:")]
    if reason := stays_on_one_device(release, name):
        assert reason in record["said"]
        assert record["replicas"] == {}
    elif name in ON_ONE_DEVICE:
        (notice,) = [line for line in notices if "sit idle" in line and "cannot be split" not in line]
        assert ON_ONE_DEVICE[name] in notice, notice
        assert "to use them" in notice, notice
    else:
        assert_all_ran(name, 2, record)
        warnings = [line for line in notices if any(map(line.count, ("warning", "per replica", "on one device")))]
        assert len(warnings) == (name in WARNINGS) + (name in NOISY), warnings
        assert ("batch norm acts per replica" in "".join(warnings)) == (name in NOISY)
        assert WARNINGS.get(name, "") in "".join(warnings)


def in_ci_unless(left_out, names):
    return [pytest.param(name, marks=[pytest.mark.full] if name in left_out else []) for name in names]


@pytest.mark.parametrize("name", in_ci_unless(LEFT_TO_THE_FULL_RUN, SCRIPTS))
def test_on_two_devices_or_on_one_with_the_reason(name, alone, two_devices, release):
    assert_right_on_two_devices(release, name, two_devices[name], alone[name])


@pytest.mark.parametrize("name", in_ci_unless(set(SCRIPTS) - set(IN_PIECES_IN_CI), SCRIPTS))
def test_in_three_pieces_or_whole_with_the_reason(name, alone, three_pieces):
    said = three_pieces[name]["said"]
    if "batch norm acts on each piece alone" not in said:
        assert_same_numbers(name, three_pieces[name], alone[name])
    if name in IN_PIECES_IN_CI:
        assert "fit runs each batch in 3 pieces" in said
        assert "tflaunch: warning" not in said


@pytest.mark.parametrize("name", ["sequential_with_validation", *in_ci_unless(OWN_CODE, ["added_loss"])])
def test_in_pieces_on_each_of_two_devices(name, alone, pieces_on_two_devices):
    assert_same_numbers(name, pieces_on_two_devices[name], alone[name])
    assert_all_ran(name, 2, pieces_on_two_devices[name])
    assert "tflaunch: warning" not in pieces_on_two_devices[name]["said"]


@pytest.mark.parametrize("name", in_ci_unless(list(NOT_IN_PIECES)[3:], NOT_IN_PIECES))
def test_auto_leaves_whole_what_would_get_other_numbers(name, alone, auto_pieces):
    assert_same_numbers(name, auto_pieces[name], alone[name])
    assert NOT_IN_PIECES[name] in auto_pieces[name]["said"]


def check_a_sample(folders, release, names, **env):
    plain, replicas = (run_corpus(folders, release, names, *start, **env) for start in (["python"], TWO_DEVICES))
    for name in names:
        assert_right_on_two_devices(release, name, replicas[name], plain[name])


@pytest.mark.versions(sample=True, newest=False)
def test_a_sample_on_an_older_keras(tmp_path_factory, release):
    check_a_sample(tmp_path_factory, release, ON_OLDER_RELEASES_IN_CI)


@pytest.mark.full
@pytest.mark.versions(older=False)
def test_a_sample_on_tf_keras(tmp_path_factory, release):
    check_a_sample(
        tmp_path_factory, release, [*ON_OLDER_RELEASES_IN_CI, "batch_norm_on_few_rows"], TF_USE_LEGACY_KERAS="1"
    )


@pytest.mark.full
@pytest.mark.versions(older=False)
def test_with_xla_for_every_model_as_on_a_gpu(tmp_path_factory, release):
    starts = (["python"], TWO_DEVICES)
    plain, replicas = (run_corpus(tmp_path_factory, release, DISTRIBUTED, *start, CORPUS_XLA="1") for start in starts)
    compilable = [name for name in DISTRIBUTED if "error" not in plain[name]]
    assert len(compilable) > 0.8 * len(DISTRIBUTED)
    for name in compilable:
        assert_same_numbers(name, replicas[name], plain[name])
    unsaid = [name for name in compilable if name not in WARNINGS]
    assert [name for name in unsaid if re.search("without XLA|sit idle", replicas[name]["said"])] == []


@pytest.mark.parametrize("name", ON_WORKERS_IN_CI)
def test_on_two_workers(name, alone, two_workers):
    assert_right_on_two_workers(name, alone, two_workers)


@pytest.mark.full
@pytest.mark.versions(older=False)
@pytest.mark.parametrize("name", [name for name in DISTRIBUTED if name not in ON_WORKERS_IN_CI])
def test_the_other_scripts_on_two_workers(name, alone, two_workers):
    assert_right_on_two_workers(name, alone, two_workers)


def assert_right_on_two_workers(name, alone, two_workers):
    chief, other = two_workers[name], two_workers[f"{name}.1"]
    assert_same_numbers(name, chief, alone[name])
    assert other["results"] == chief["results"]
    # Those calls stay within a worker, which has one device here.
    if name not in ("evaluate_and_predict", "weights_seen_during_predict"):
        assert_all_ran(name, 2, chief, other)


@pytest.mark.parametrize("name", in_ci_unless(LEFT_TO_THE_FULL_RUN, OWN_CODE))
def test_a_models_own_code_on_three_devices(name, alone, three_devices_named):
    assert_same_numbers(name, three_devices_named[name], alone[name])
    assert_all_ran(name, 3, three_devices_named[name])


@pytest.mark.parametrize("name", ["contrastive_step"])
def test_under_a_named_strategy_a_failed_check_is_a_warning(name, three_devices_named):
    assert_all_ran(name, 3, three_devices_named[name])
    assert "differs from one device's; continuing" in three_devices_named[name]["said"]


@pytest.mark.parametrize(
    ("name", "steps"),
    [("tuning_loop", 2 * 2 * 3), ("sequential_with_validation", 2 * (3 + 1))],
    ids=["two fits of two epochs of three steps", "two epochs of three steps and one of validation"],
)
def test_every_step_is_on_both_replicas_and_no_check_leaves_a_mark(name, steps, two_devices):
    dense_layers = 2
    assert set(two_devices[name]["replicas"].values()) == {steps * dense_layers}


@pytest.mark.parametrize("name", ["own_strategy"])
def test_a_scripts_own_strategy_is_left_alone(name, alone, two_devices):
    assert two_devices[name]["results"] == alone[name]["results"]
    assert_all_ran(name, 3, two_devices[name])
    assert "tflaunch" not in two_devices[name]["said"]


@pytest.mark.parametrize("name", ["two_threads_at_once"])
def test_of_two_fits_at_once_one_has_the_replicas(name, alone, two_devices):
    assert_same_numbers(name, two_devices[name], alone[name])
    assert_all_ran(name, 2, two_devices[name])
    assert "another thread's fit has the replicas" in two_devices[name]["said"]


@pytest.mark.versions(older=False)
@pytest.mark.full
def test_random_models_equal_one_device_and_nine_in_ten_are_distributed(tmp_path_factory, release):
    names = [f"random_model-{seed}" for seed in range(40)]
    plain, replicas = (run_corpus(tmp_path_factory, release, names, *start) for start in (["python"], TWO_DEVICES))
    for name in names:
        assert_same_numbers(name, replicas[name], plain[name])
        assert bool(replicas[name]["replicas"]) != ("sit idle" in replicas[name]["said"]), replicas[name]["said"]
    assert sum(bool(replicas[name]["replicas"]) for name in names) >= 0.9 * len(names)
