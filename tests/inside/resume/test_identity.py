"""A finished fit is skipped only if all that decides its result is the same. The scenarios are in jobs/changes.py."""

import pytest

from tests.inside.resume.support import SAVING, outcomes

# What the warning gives as the reason for training again.
IN_CI = {
    "dropout_rate": "its training step",
    "one_row": "its input",
    "constant_in_a_map": "its input",
    "schedule": "its callbacks",
    "table_in_a_called_function": "differs in its input",
    "setting_with_the_name_of_what_it_sets": "differs in its callbacks",
}
OTHERS = {
    "one_starting_weight": "its starting weights",
    "batch_size": "its batch_size",
    "constant_in_the_loss": "its training step",
    "momentum": "its optimizer",
    "frozen_layer": "its training step",
    "sample_weights": "its input",
    "validation_data": "its validation data",
    "setting_of_a_test_step": "its test_step",
    "fold_of_a_dataset": "its input",
    "contents_of_a_file": "its input",
    "later_batch_of_a_generator": "its input",
    "schedule_that_asks_a_trial": "its callbacks",
    "patience": "differs in its callbacks",
    "fewer_epochs": "its length",
    "saved_dataset": "differs in its input",
    "files_whose_names_a_map_makes": "its input cannot be compared",
    "first_value_of_a_callbacks_state": "what its callbacks hold",
    "setting_named_like_a_path": "differs in its callbacks",
    "option_with_a_computed_key": "what its callbacks hold",
    "options_as_keywords": "differs in its callbacks",
    "date": "differs in its input",
    "value_without_attributes": "differs in its input",
    "class_weight_like_a_clock": "its class_weight",
    "metric_of_an_eager_model": "its metrics",
    "monitor": "what its callbacks hold",
    "callback_that_writes_logs": "differs in its callbacks",
    "callback_that_changes_the_input": "differs in its callbacks",
}


def run_twice(cpu, names):
    # As when saving the model fails after training.
    command = ["tflaunch", *SAVING, "--", "sh", "-c", 'python "$@"; exit 3', "sh"]
    first = outcomes(cpu, command, "changes.py", names, status=3, env={"STOP": "1"})
    files = {path: path.read_bytes() for path in cpu.dir.glob("saved/fit*")}
    second = outcomes(cpu, ["tflaunch", *SAVING], "changes.py", names)
    assert {each.status for each in (*first.values(), *second.values())} == {0}, (first, second)
    return first, files, second


@pytest.mark.slow
@pytest.mark.parametrize("changes", [IN_CI, pytest.param(OTHERS, marks=pytest.mark.full)], ids=["some", "others"])
def test_a_changed_fit_trains_says_why_and_keeps_the_other_file(cpu, subtests, changes):
    _, files, second = run_twice(cpu, changes)
    for name, reason in changes.items():
        with subtests.test(name):
            assert (len(second[name].steps), reason in second[name].said) == (2, True), (name, second[name].said)
    assert len(files) == len(changes)
    assert {path: path.read_bytes() for path in cpu.dir.glob("saved/fit*")} == files


@pytest.mark.slow
def test_the_same_fit_is_skipped_and_one_with_other_kernels_is_resumed_once(cpu):
    same = ["nothing", "line_names_and_earlier_fits", "same_files_and_table", "unused_option_and_a_start_time"]
    first, _, second = run_twice(cpu, [*same, "kernels_of_an_unfinished_fit", "monitor_of_an_unfinished_fit"])
    for name in same:
        assert (second[name].steps, second[name].result) == ([], first[name].result), second[name].said
    redrawn = second["kernels_of_an_unfinished_fit"]
    assert [epoch for epoch, _ in redrawn.steps] == [1, 1, 0, 0, 1, 1]
    assert redrawn.said.count("differs in its starting weights, as it may without a seed") == 1
    watched = second["monitor_of_an_unfinished_fit"]
    assert (len(watched.steps), watched.result) == (2, True), watched.said
    assert "differs in ModelCheckpoint;" in watched.said
    assert list((cpu.dir / "saved").iterdir()) == []


@pytest.mark.slow
def test_a_project_is_told_from_the_libraries_that_are_installed_beside_it(cpu):
    """As `pip install --target .` leaves them. The project's folder has a name like that of site-packages."""
    script = """
        import keras, numpy as np, library, schedules
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        schedule = keras.callbacks.LearningRateScheduler(lambda epoch: schedules.rate(epoch) * library.one())
        model.fit(np.ones((4, 1)), np.ones((4, 1)), verbose=0, callbacks=[schedule])
        raise SystemExit(3)
    """
    cpu.write("ml-packages/job.py", script)
    cpu.write("ml-packages/library-1.0.dist-info/RECORD", "library.py,,\n")
    cpu.write("ml-packages/library.py", "import time\nloaded = str(time.time())\ndef one(): return bool(loaded)")
    said = []
    for rate in ("0.1", "0.1", "0.25"):
        cpu.write("ml-packages/schedules.py", f"def rate(epoch): return {rate}")
        said.append(cpu.tflaunch(*SAVING, "ml-packages/job.py").stderr)
    assert ["this fit had finished" in each for each in said] == [False, True, False], said
    assert "differs in its callbacks" in said[2]
