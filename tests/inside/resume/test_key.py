"""A finished fit is skipped only if all that decides its result is the same. The scenarios are in jobs/changes.py."""

import pytest

from tests.inside.resume.support import SAVING, outcomes

# What the warning gives as the reason for training again.
IN_CI = {
    "dropout_rate": "its training step",
    "one_row": "its input",
    "constant_in_a_map": "its input",
    "schedule": "`factor`",
    "table_in_a_called_function": "differs in its input",
    "setting_with_the_name_of_what_it_sets": "`Decay.learning_rate`",
}
OTHERS = {
    "one_starting_weight": "its starting weights",
    "batch_size": "its batch_size",
    "constant_in_the_loss": "its training step",
    "momentum": "its optimizer",
    "frozen_layer": "its training step",
    "sample_weights": "its input",
    "validation_data": "its validation data",
    "setting_of_a_test_step": "its validation step",
    "fold_of_a_dataset": "its input",
    "later_batch_of_a_generator": "`scale`",
    "schedule_that_asks_a_trial": "`FixedTrial._params`",
    "patience": "`EarlyStopping.patience`",
    "fewer_epochs": "longer than the 1 asked for",
    "files_whose_names_a_map_makes": "input that cannot be looked into",
    "first_value_of_a_callbacks_state": "`Halving.rate`",
    "setting_named_like_a_path": "`rate_path`",
    "option_with_a_computed_key": "`options`",
    "date": "`cutoff`",
    "value_without_attributes": "`cutoff`",
    "class_weight": "its class_weight",
    "metric_of_an_eager_model": "its losses or metrics",
    "monitor": "`ModelCheckpoint.monitor`",
    "callback_that_changes_the_input": "`by`",
}


def run_twice(cpu, names, edit=None):
    # As when saving the model fails after training.
    command = ["tflaunch", *SAVING, "--", "sh", "-c", 'python "$@" && test -z "$(printenv STOP)"', "sh"]
    first = outcomes(cpu, command, "changes.py", names, status=1, env={"STOP": "1"})
    files = {path: path.read_bytes() for path in cpu.dir.glob("saved/fit*")}
    second = outcomes(cpu, command, "changes.py", names, env={"EDIT": edit})
    assert {each.status for each in (*first.values(), *second.values())} == {0}, (first, second)
    return first, files, second


@pytest.mark.slow
@pytest.mark.parametrize("changes", [IN_CI, pytest.param(OTHERS, marks=pytest.mark.full)], ids=["some", "others"])
def test_a_changed_fit_trains_says_why_and_keeps_the_other_file(cpu, subtests, changes):
    _, files, second = run_twice(cpu, changes, edit=1)
    for name, reason in changes.items():
        with subtests.test(name):
            assert len(second[name].steps) == 2, (name, second[name].said)
            assert reason in second[name].said, (name, second[name].said)
    assert len(files) == len(changes)
    assert {path: path.read_bytes() for path in cpu.dir.glob("saved/fit*")} == files


@pytest.mark.slow
@pytest.mark.full
def test_an_unchanged_job_goes_on_whatever_chance_and_the_clock_have_changed(cpu):
    same = ["nothing", "line_names_and_earlier_fits", "same_files_and_table", "unused_option_and_a_start_time"]
    first, _, second = run_twice(cpu, [*same, "kernels_of_an_unfinished_fit"])
    for name in same:
        assert second[name].steps == [], second[name].said
        assert second[name].result == first[name].result
    assert [epoch for epoch, _ in second["kernels_of_an_unfinished_fit"].steps] == [1, 1, 0, 0, 1, 1]


@pytest.mark.full
def test_a_callback_with_other_settings_gets_no_saved_state_under_resume(cpu):
    names = ["monitor_of_an_unfinished_fit"]
    outcomes(cpu, ["tflaunch", *SAVING], "changes.py", names, env={"STOP": "1"})
    (watched,) = outcomes(cpu, ["tflaunch", *SAVING, "--resume"], "changes.py", names, env={"EDIT": 1}).values()
    assert len(watched.steps) == 2, watched.said
    assert watched.result is True
