"""Each scenario of jobs/fits.py and jobs/loops.py, stopped and run again, ends as it does under plain Python."""

import signal
from typing import NamedTuple

import pytest

from tests.inside.resume.support import stopped_and_resumed


class Expected(NamedTuple):
    # The stopped run's status.
    status: int = -signal.SIGTERM
    # The one warning of the second run, if it has any.
    warning: str = ""
    # What it says as it exits with 78, if it does.
    refusal: str = ""
    repeats_steps: bool = False
    is_exact: bool = True
    # The rows that the second run has to decode, and how many more it may: two batches for each iterator.
    decodes: int = 0
    reads_ahead: int = 0


FITS_IN_CI = {
    "decoded_before_the_shuffle": Expected(decodes=18, reads_ahead=16),
    "own_strategy": Expected(),
    "files_in_a_new_folder_for_each_run": Expected(),
    "folds_that_load_their_best_weights_from_one_file": Expected(),
    "callbacks_with_state": Expected(),
    "handler_that_ends_the_fit_after_its_epoch": Expected(status=0),
}
OTHER_FITS = {
    "arrays_with_validation": Expected(),
    "text_and_outside_variables": Expected(),
    "last_step_of_an_epoch": Expected(status=-signal.SIGUSR2),
    "last_step_of_the_fit": Expected(),
    "several_steps_in_a_call": Expected(),
    "decoded_in_the_first_epoch": Expected(decodes=48, reads_ahead=8),
    "decoded_by_the_batch": Expected(decodes=18, reads_ahead=16),
    "decoded_and_repeated": Expected(decodes=8, reads_ahead=32),
    "unknown_length_with_a_cache": Expected(),
    "random_augmentation": Expected(),
    "generator": Expected(),
    "sequence_beside_a_callback_that_draws": Expected(),
    "eager": Expected(),
    "dropout": Expected(),
    "dropout_with_a_generator": Expected(),
    "text_in_mixed_precision": Expected(),
    "older_optimizer_with_a_plateau": Expected(),
    "callback_that_changes_a_variable_outside": Expected(),
    "callback_that_changes_its_sequence": Expected(),
    "callback_that_changes_a_variable_of_a_map": Expected(),
    "callback_that_freezes_a_layer": Expected(refusal="lacks `Dense.trainable`"),
    "long_validation": Expected(),
    "in_a_thread": Expected(),
    "handler_that_exits": Expected(status=0),
    "handler_that_ends_the_fit_at_once": Expected(status=0),
    "step_that_hangs": Expected(repeats_steps=True),
    "more_epochs_after_the_best_weights_were_put_back": Expected(status=0),
    "stopped_early_in_mid_epoch_and_then_another_fit": Expected(),
    "own_backup": Expected(status=1),
    "callback_that_changes_what_the_step_has_read": Expected(refusal="lacks `scale`"),
    "two_fits_with_start_times_in_their_callbacks": Expected(),
}
LOOPS = {
    "loop_over_a_dataset": Expected(),
    "loop_over_epochs": Expected(),
    "loop_over_a_generator_with_an_unbuilt_model": Expected(repeats_steps=True),
    "loop_that_takes_several_items_in_a_step": Expected(),
    "loop_whose_generators_feed_one_another": Expected(),
    "loop_that_shares_random_numbers_with_its_generator": Expected(
        warning="`batches` gave other items", is_exact=False
    ),
    "finished_loop_whose_last_values_are_used": Expected(),
    "finished_loop_with_a_running_total": Expected(),
    "loop_that_changes_the_scripts_values": Expected(),
    "loop_whose_handler_sets_a_flag": Expected(status=-signal.SIGUSR1),
    "loop_over_a_compiled_model": Expected(),
    "loop_that_draws_from_tf_random": Expected(warning="draws from tf.random", is_exact=False),
    "finished_loop_with_state_that_cannot_be_saved": Expected(refusal="needs `SimpleNamespace.lock`"),
    "loop_whose_position_is_a_time": Expected(),
    "loop_with_a_scaler_a_large_array_and_objects": Expected(),
    "loop_that_changes_what_its_trace_has_read": Expected(repeats_steps=True),
    "loop_that_draws_with_a_seed": Expected(refusal="lacks `tf.random.*(seed="),
    "loop_that_makes_generators_without_a_seed": Expected(),
    "loop_that_ends_with_a_break": Expected(),
    "loop_without_steps": Expected(status=0, warning="write `for step in tflaunch.steps("),
}


def compare(expected, plain, stopped, resumed):
    story = plain.said + stopped.said + resumed.said
    assert plain.status == 0, story
    assert stopped.status == expected.status, story
    assert resumed.status == (78 if expected.refusal else 0), story
    if expected.refusal:
        assert expected.refusal in resumed.said
        return
    assert (resumed.result == plain.result) == expected.is_exact, story
    if expected.repeats_steps:
        assert 0 < len(resumed.steps) < len(plain.steps), story
        rest = resumed.steps[1:] if "step 0 runs once more" in resumed.said else resumed.steps
        assert rest == plain.steps[-len(rest) :], story
    else:
        assert stopped.steps + resumed.steps == plain.steps, story
    assert expected.decodes <= resumed.decoded <= expected.decodes + expected.reads_ahead, story
    assert expected.warning in resumed.said, story
    assert resumed.said.count("tflaunch: warning") == bool(expected.warning), story


@pytest.fixture
def check(machine, subtests):
    def check(script, expectations, env=None):
        for name, runs in stopped_and_resumed(machine, script, expectations, env).items():
            with subtests.test(name):
                compare(expectations[name], *runs)

    return check


@pytest.mark.slow
@pytest.mark.versions
def test_fits(check):
    check("fits.py", FITS_IN_CI)


@pytest.mark.full
def test_other_fits(check):
    check("fits.py", OTHER_FITS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [["arrays_with_validation"], pytest.param([*FITS_IN_CI, *OTHER_FITS], marks=pytest.mark.full)],
    ids=["one", "all"],
)
def test_fits_on_tf_keras(check, names):
    # Keras 2's dropout keeps its state inside TensorFlow.
    expected = FITS_IN_CI | OTHER_FITS | {"dropout": Expected(warning="draws from tf.random", is_exact=False)}
    check("fits.py", {name: expected[name] for name in names}, {"TF_USE_LEGACY_KERAS": "1"})


@pytest.mark.slow
def test_a_hand_written_loop(check):
    names = ("loop_over_a_dataset", "loop_over_epochs", "loop_without_steps", "loop_that_changes_the_scripts_values")
    names += (
        "loop_that_draws_from_tf_random",
        "loop_whose_position_is_a_time",
        "loop_that_takes_several_items_in_a_step",
    )
    names += ("loop_with_a_scaler_a_large_array_and_objects", "loop_that_changes_what_its_trace_has_read")
    names += (
        "loop_whose_generators_feed_one_another",
        "loop_that_shares_random_numbers_with_its_generator",
        "loop_that_draws_with_a_seed",
        "finished_loop_with_state_that_cannot_be_saved",
        "loop_whose_handler_sets_a_flag",
    )
    check("loops.py", {name: LOOPS[name] for name in names})


@pytest.mark.full
@pytest.mark.versions
def test_hand_written_loops(check, release):
    # Keras 2 makes a compiled model's variables for training only in its first step.
    compiled = Expected(repeats_steps=release.keras_release < (3,))
    loops = LOOPS | {"loop_over_a_compiled_model": compiled}
    if release.keras_release < (2, 11):  # Its optimizers do so too.
        loops["loop_over_a_dataset"] = compiled
    if release.environment:  # It has no scikit-learn.
        del loops["loop_with_a_scaler_a_large_array_and_objects"]
    check("loops.py", loops)
