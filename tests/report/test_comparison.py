"""The verdict on a run beside its baseline, and `tflaunch compare`."""

import json
import random
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from tests.report.test_record import VERSION_1
from tflaunch.inside.watch.pace import Pace
from tflaunch.report.comparison.baseline import accept_command
from tflaunch.report.comparison.compare import compare
from tflaunch.report.comparison.direction import direction_of
from tflaunch.report.model import Commit, Epoch, FitRecord, MeasuredTest, RunRecord
from tflaunch.spec.kinds import Percent
from tflaunch.spec.report import Tolerance

OF_0_2 = Path(__file__).with_name("run-0.2.0.json")
ON_H100 = msgspec.json.decode(VERSION_1.read_bytes(), type=RunRecord)
ON_T4 = replace(ON_H100, gpus=tuple(replace(gpu, name="Tesla T4") for gpu in ON_H100.gpus))


def fit(model="net", speed=100.0, peak_mib=1000.0, test=None, steps=1000, **metrics):
    epochs = (Epoch(1, {"loss": 9.0}), Epoch(2, {"loss": 0.5, "val_accuracy": 0.9} | metrics))
    return FitRecord(model=model, epochs=epochs, speeds=(speed,) * 8, steady_steps=steps, peak_mib=peak_mib, test=test)


def run(*fits, on=ON_H100, **more):
    return replace(on, fits=fits, **more)


def judged(old, new, **tolerance):
    return compare(old, new, Tolerance(**tolerance))


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"loss": 0.509, "val_accuracy": 0.883, "speed": 76.0, "peak_mib": 1149.0}, None),
        ({"loss": 0.1, "val_accuracy": 0.99, "speed": 500.0, "peak_mib": 10.0, "new_metric": 1.0}, None),
        ({"speed": 40.0, "steps": 10}, None),
        ({"loss": 0.52}, "net: loss went from 0.5 to 0.52 (+4.0%)"),
        ({"val_accuracy": 0.88}, "net: val_accuracy went from 0.9 to 0.88 (-2.2%)"),
        ({"loss": None}, "net: loss is not finite"),
        ({"new_metric": None}, "net: new_metric is not finite"),
        ({"speed": 74.0}, "net: steps a second went from 100 to 74 (-26.0%)"),
        ({"peak_mib": 1200.0}, "net: peak GPU memory went from 1,000 MiB to 1,200 MiB (+20.0%)"),
        ({"model": "other"}, "net: the baseline's fit is missing"),
    ],
)
def test_the_default_tolerance(change, problem):
    comparison = judged(run(fit()), run(fit(**change)))
    assert comparison.problems == ((problem,) if problem else ())
    assert comparison.status == (65 if problem else 0)


def test_a_negative_loss_is_worse_as_it_rises():
    assert judged(run(fit(loss=-5.0)), run(fit(loss=-4.0))).status == 65
    assert judged(run(fit(loss=-5.0)), run(fit(loss=-6.0))).status == 0


def test_a_metric_that_is_gone_is_a_regression():
    assert judged(run(fit(auc=0.9)), run(fit())).problems == ("net: the baseline's auc is missing",)


def test_any_allows_every_change_but_no_nan():
    anything = {"metrics": "any", "speed": "any", "memory": Percent(1000)}
    assert judged(run(fit()), run(fit(loss=9.0, speed=1.0, peak_mib=5000.0)), **anything).status == 0
    assert judged(run(fit()), run(fit(loss=None)), **anything).status == 65


def test_a_run_that_diverged_at_any_point_fails_and_is_no_baseline():
    assert judged(run(fit()), run(fit(), diverged="in epoch 1")).problems == ("in epoch 1",)
    assert judged(run(fit(loss=None)), run(fit())).status == 78
    assert judged(run(fit(val_loss=None)), run(fit(val_loss=0.5))).status == 78


def test_a_scripts_numbered_metrics_are_told_apart():
    old = run(fit(recall_at_10=0.5))
    assert judged(old, run(fit(recall_at_5=0.3, recall_at_10=0.5))).status == 0
    assert judged(old, run(fit(recall_at_5=0.5))).status == 65
    assert judged(old, run(fit(recall_at_10=0.1)), ignore=("recall_at_10",)).status == 0


def test_only_a_test_may_keep_a_nan_that_the_baseline_has():
    assert judged(run(fit(loss=None)), run(fit(loss=None))).status == 65
    assert judged(run(fit(loss=None, test="t")), run(fit(loss=None, test="t"))).status == 0


@pytest.mark.parametrize(
    ("direction", "names"),
    [
        (
            "lower",
            "val_loss dice_loss mean_absolute_error mae age_root_mean_squared_error false_negatives kl_divergence",
        ),
        ("higher", "val_sparse_top_k_categorical_accuracy auc_1 f1_score mean_io_u r2_score error_accuracy AUC"),
        ("ignore", "learning_rate lr"),
        (None, "reward loss_scale gradient_norm neg_mean_squared_error mirror"),
    ],
)
def test_which_way_a_metric_improves(direction, names):
    assert {name: direction_of(name, Tolerance()) for name in names.split()} == dict.fromkeys(names.split(), direction)


def test_it_asks_about_a_metric_that_moved_and_that_it_does_not_know():
    old, new = run(fit(val_reward=10.0)), run(fit(val_reward=5.0))
    assert judged(old, old).status == 0
    assert judged(old, new).status == 78
    assert "which way is better for val_reward?" in judged(old, new).problems[0]
    assert judged(old, new, higher_is_better=("reward",)).status == 65
    assert judged(old, new, lower_is_better=("*ward",)).status == 0
    assert judged(old, new, ignore=("val_reward",)).status == 0


def test_speed_and_memory_are_judged_only_on_the_same_model():
    assert judged(run(fit()), run(fit(speed=10.0, peak_mib=9000.0), on=ON_T4)).status == 0
    assert judged(run(fit()), run(fit(loss=0.6), on=ON_T4)).status == 65
    laptop, slow = run(fit(), gpus=(), cpu="A"), run(fit(speed=10.0), gpus=(), cpu="A")
    assert judged(laptop, slow).status == 65
    assert judged(laptop, replace(slow, cpu="B")).status == 0


def paced(draws, step_s, noise, stall_every=0):
    pace = Pace()
    for step in range(1, 500):
        stall = step_s * stall_every * (stall_every and step % stall_every == 0)
        recompile = 30 * (step == 40)
        pace.add(1, step_s * draws.lognormvariate(0, noise) + stall + recompile)
    return run(replace(fit(), **pace.summary()))


@pytest.mark.parametrize("noise", [0.01, 0.3, 0.8])
def test_noise_and_a_recompile_raise_no_alarm_and_half_the_speed_always_does(noise):
    draws = random.Random(0)
    for _ in range(50):
        old = paced(draws, 0.01, noise)
        assert judged(old, paced(draws, 0.01, noise)).status == 0
        assert judged(old, paced(draws, 0.02, noise)).status == 65
        assert judged(old, paced(draws, 0.01, noise, stall_every=8)).status == 65 or noise > 0.3


def timed(steps, speed, epochs, between=0.0):
    each = {"steps": steps, "seconds": steps / speed + between}
    timed_epochs = tuple(Epoch(number + 1, {"loss": 0.5}, **each) for number in range(epochs))
    return run(replace(fit(speed=speed, steps=steps * epochs), epochs=timed_epochs))


@pytest.mark.parametrize("epochs", [1, 5])
def test_with_another_batch_size_the_epochs_time_decides(epochs):
    large, small = timed(100, 50.0, epochs), timed(1600, 100.0, epochs)
    assert judged(large, small).problems == ("net: seconds an epoch went from 2 to 16 (+700.0%)",)
    assert judged(small, large).status == 0


def test_the_time_between_epochs_is_judged_where_there_are_enough():
    assert judged(timed(100, 50.0, 5), timed(100, 50.0, 5, between=0.5)).status == 0
    assert judged(timed(100, 50.0, 5), timed(100, 50.0, 5, between=2.0)).status == 65
    assert judged(timed(100, 50.0, 2), timed(100, 50.0, 2, between=2.0)).status == 0
    assert judged(timed(2, 50.0, 5), timed(2, 50.0, 5, between=0.04)).status == 0
    assert judged(timed(2, 50.0, 5), timed(2, 50.0, 5, between=2.0)).status == 65


def test_the_weights_that_were_restored_are_judged_except_beside_a_record_of_0_2():
    def stopped(*losses, restored=None):
        epochs = tuple(Epoch(number, {"loss": loss}) for number, loss in enumerate(losses, 1))
        return run(replace(fit(), epochs=epochs, restored_epoch=restored))

    assert judged(stopped(0.5, 0.6, restored=1), stopped(0.5, 0.6, 0.7, restored=1)).status == 0
    assert judged(stopped(0.5, 0.6, restored=1), stopped(0.5, 0.6)).status == 65
    assert judged(replace(stopped(0.6, 0.5), versions={"tflaunch": "0.2.0"}), stopped(0.6, 0.5, restored=1)).status == 0


def test_the_fits_of_tests_are_found_in_any_order_and_whatever_keras_numbered():
    old = run(fit("sequential", test="a", auc=0.8), fit("sequential_1", test="b", auc_1=0.6, loss=2.0))
    new = run(fit("sequential", test="b", auc=0.6, loss=2.0), fit("sequential_1", test="a", auc_1=0.8))
    assert judged(old, new).status == 0


def test_each_fold_is_judged():
    folds = [fit(f"sequential_{index}") for index in range(30)]
    worse = [folds[0], fit("sequential_1", loss=0.7), *folds[2:]]
    assert judged(run(*folds), run(*worse)).problems == ("sequential, fit 2: loss went from 0.5 to 0.7 (+40.0%)",)
    assert judged(run(*folds), run(*folds[:-1])).problems == ("sequential, fit 30: the baseline's fit is missing",)


def test_a_test_that_needs_more_memory_is_a_regression():
    old, new = (run(tests=(MeasuredTest("a", peak, 0), MeasuredTest("b", peak / 20, 0))) for peak in (200, 400))
    assert judged(old, new).problems == ("a: peak GPU memory went from 200 MiB to 400 MiB (+100.0%)",)


def test_a_test_that_took_much_memory_cannot_vanish_unseen():
    old = run(fit(), tests=(MeasuredTest("large", 200, 0), MeasuredTest("small", 10, 0)))
    new = run(fit(), tests=(MeasuredTest("renamed", 800, 0),))
    assert judged(old, new).problems == ("large: the baseline's peak GPU memory is missing",)
    assert judged(old, new, memory="any").status == 0
    assert judged(old, replace(new, gpus=ON_T4.gpus)).status == 0


def test_nothing_to_compare_is_never_a_pass():
    assert judged(run(gpus=()), run(gpus=())).status == 78
    assert judged(run(), run(on=ON_T4)).status == 78
    assert judged(run(fit(), status=1), run(fit())).status == 78
    assert judged(run(fit()), run(fit(), status=None)).status == 65


def test_a_run_that_failed_only_its_baseline_can_be_the_next_one():
    accepted = run(fit(), status=65, baseline_problems=("slower",))
    assert judged(accepted, run(fit())).status == 0


def test_records_of_0_1_are_compared_by_their_gpu_memory(command):
    larger = replace(ON_H100, gpus=tuple(replace(gpu, peak_memory_mib=9000) for gpu in ON_H100.gpus))
    Path("new.json").write_bytes(msgspec.json.encode(larger))
    assert "no regression in memory; not judged: metrics, speed" in command("compare", VERSION_1, VERSION_1).stdout
    assert command("compare", VERSION_1, "new.json").returncode == 65


def test_records_of_0_2_are_compared_by_their_metrics_and_their_epochs_speed():
    old = msgspec.json.decode(OF_0_2.read_bytes(), type=RunRecord)
    (same,) = old.fits
    assert judged(old, old).status == 0
    slow = replace(old, fits=(replace(same, speeds=(300.0,) * 8, steady_steps=1000),))
    assert [each.split()[1] for each in judged(old, slow).problems] == ["steps"]
    # It kept only the last twenty fits.
    new = replace(old, versions={}, fits=(fit("sequential", loss=50.0), *[same] * 20))
    assert judged(replace(old, fits=(same,) * 20), new).status == 0


def test_the_command_writes_a_table_json_a_summary_and_a_page(command, monkeypatch):
    old = run(fit("<b>|net"), commit=Commit("a" * 40, True), packages={"pandas": "2.2"})
    new = run(fit("<b>|net", loss=None), commit=Commit("b" * 40, True), packages={"pandas": "3.0"}, spec={}, on=ON_T4)
    Path("out").mkdir()
    Path("old.json").write_text(msgspec.json.encode(old).decode(), encoding="utf-8-sig")
    Path("out/run.json").write_bytes(msgspec.json.encode(new))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")

    done = command("compare", "--page", "page.html", "old.json", "out")
    assert done.returncode == 65
    assert done.stderr == "tflaunch: error: this run is worse than old.json:\n  <b>|net: loss is not finite\n"
    rows = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert "<b>|net loss 0.5 nan NOT FINITE" in rows
    assert "steps a second 100 100 not judged: another model of GPU" in rows
    assert f"commit {'a' * 12} {'b' * 12}" in rows
    assert "GPU 2 x NVIDIA H100 80GB HBM3 2 x Tesla T4" in rows
    assert "pandas 2.2 3.0" in rows
    assert "spec memory.limit 3072MiB -" in rows
    assert r"| \<b\>\|net | loss | 0\.5 | nan |  | NOT FINITE |" in Path("summary.md").read_text()
    page = Path("page.html").read_text()
    assert "<b>" not in page
    assert 'class="line c0 baseline"' in page

    printed = json.loads(command("compare", "--json", "old.json", "out").stdout, parse_constant=pytest.fail)
    assert printed["status"] == 65
    assert {key: printed["figures"][0][key] for key in ("old", "new", "verdict")} == {
        "old": 0.5,
        "new": None,
        "verdict": "not finite",
    }


def test_the_command_takes_the_tolerance_from_the_spec(command):
    for name, loss in (("old.json", 0.5), ("new.json", 0.54)):
        Path(name).write_bytes(msgspec.json.encode(run(fit(loss=loss))))
    assert command("compare", "old.json", "new.json").returncode == 65
    Path("devices.yaml").write_text("report: {tolerance: {metrics: 10 %}}")
    assert command("compare", "old.json", "new.json").returncode == 0
    assert "add the % sign" in command("compare", "--set=report.tolerance.metrics=0.1", "old.json", "new.json").stderr


@pytest.mark.parametrize("text", ["", "{}", "[1]", '{"version": 2}', "<html>"])
def test_a_file_that_is_no_record_is_refused(command, text):
    Path("old.json").write_text(text)
    done = command("compare", "old.json", VERSION_1)
    assert done.returncode == 78
    assert done.stderr.startswith("tflaunch: error: old.json: ")


def test_the_command_that_accepts_a_run_suits_the_place():
    github = {"TFLAUNCH_CI": "github", "GITHUB_RUN_ID": "7", "GITHUB_JOB": "train"}
    gitlab = {"TFLAUNCH_CI": "gitlab", "CI_PROJECT_ID": "3", "CI_JOB_ID": "9"}
    assert accept_command("out", "my base.json", {}) == "cp out/run.json 'my base.json'"
    assert 'gh run download 7 --name train-record --dir "$d"' in accept_command("out", "b.json", github)
    assert 'glab api projects/3/jobs/9/artifacts/out/run.json > "$d/' in accept_command("out", "b.json", gitlab)
