"""`run --baseline`. The job writes what a fit would, so that most of these need not wait for TensorFlow."""

import json

import pytest

from tests.jobs.support import listed
from tests.simulator import gpu_line
from tflaunch.report.progress import read_fits

JOB = """
import json, os, sys
events = [{"model": "net"}, {"epoch": {"epoch": 1, "metrics": {"loss": float(sys.argv[1])}}}]
with open(json.loads(os.environ["TFLAUNCH_PLAN"])["progress_dir"] + "/fits.jsonl", "a") as log:
    log.writelines(json.dumps({"fit": "a", **event}) + "\\n" for event in events)
print("ran")
sys.exit(int(sys.argv[2]) if sys.argv[2:] else 0)
"""


@pytest.fixture
def recorded(cpu):
    cpu.write("job.py", JOB)
    cpu.tflaunch("run", "--report", "good", "job.py", "0.5", check=True)
    (cpu.dir / "good/run.json").rename(cpu.dir / "baseline.json")
    return cpu


def test_a_worse_run_gives_65_until_it_is_accepted(recorded):
    assert recorded.tflaunch("run", "-q", "--baseline=baseline.json", "job.py", "0.5").stderr == ""
    worse = recorded.tflaunch("run", "--baseline=baseline.json", "job.py", "0.7", env={"GITHUB_STEP_SUMMARY": "s.md"})
    assert worse.returncode == 65
    assert worse.stdout == "ran\n"
    assert "net: loss went from 0.5 to 0.7" in worse.stderr
    assert json.loads((recorded.dir / "tflaunch-report/run.json").read_text())["status"] == 65
    assert "baseline&#x27;s training" in (recorded.dir / "tflaunch-report/report.html").read_text()
    assert "WORSE" in (recorded.dir / "s.md").read_text()
    assert sorted(job["status"] for job in listed(recorded).values()) == [0, 0, 65]
    recorded.run("sh", "-c", worse.stderr.rpartition("as the baseline: ")[2], check=True)
    assert recorded.tflaunch("run", "--baseline=baseline.json", "job.py", "0.7").returncode == 0


def test_the_jobs_own_failure_keeps_its_status(recorded):
    failed = recorded.tflaunch("run", "--baseline=baseline.json", "job.py", "0.7", "3")
    assert failed.returncode == 3
    assert "baseline" not in failed.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--baseline=missing.json"], "No such file"),
        (["--baseline=out/run.json", "--report=out"], "would replace its own baseline"),
        (["--baseline=empty"], "nothing to compare"),
    ],
)
def test_a_baseline_that_cannot_serve_is_refused_before_the_job_starts(recorded, options, cause):
    recorded.tflaunch("run", "--report=empty", "--", "true", check=True)
    refused = recorded.tflaunch("run", *options, "job.py", "0.5")
    assert refused.returncode == 78
    assert refused.stdout == ""
    assert cause in refused.stderr


def test_a_ci_job_without_a_baseline_runs_and_then_says_how_to_accept_it(recorded):
    github = {"TFLAUNCH_CI": "github", "GITHUB_RUN_ID": "7", "GITHUB_JOB": "train", "GITHUB_STEP_SUMMARY": "s.md"}
    first = recorded.tflaunch("run", "--baseline=missing.json", "job.py", "0.5", env=github)
    assert first.returncode == 78
    assert first.stdout == "ran\n"
    assert "gh run download 7" in first.stderr
    summary = (recorded.dir / "s.md").read_text()
    assert "Did not pass the baseline, with status 78" in summary
    assert "gh run download 7" in summary
    assert recorded.tflaunch("compare", "tflaunch-report", "baseline.json").returncode == 0


def test_a_shared_fixtures_fits_count_once_however_many_workers_set_it_up(tmp_path):
    tests = [["fixture net", "a"], ["fixture net", "b"], ["fixture net", "a"], ["test_it", "c"], None, None]
    events = (json.dumps({"fit": str(number), "model": "m", "test": test}) for number, test in enumerate(tests))
    (tmp_path / "fits.jsonl").write_text("\n".join(events))
    assert [fit.test for fit in read_fits(tmp_path, ())[0]] == ["fixture net", "fixture net", "test_it", None, None]


def test_the_trials_of_a_sweep_are_not_compared(recorded):
    recorded.tflaunch("sweep", "--set=report.baseline=baseline.json", "--over=loss=9", "job.py", "{loss}", check=True)


@pytest.mark.slow
def test_determinism_names_its_operation_and_its_key_and_a_fit_has_its_peak(machine):
    m = machine([gpu_line(0)])
    m.write(
        "train.py",
        """
        import keras, numpy as np, tensorflow as tf
        model = keras.Sequential([keras.Input((2048,)), keras.layers.Dense(2048)])
        model.compile("sgd", "mse")
        model.fit(np.ones((4, 2048)), np.ones((4, 2048)), verbose=0)
        contrast = keras.layers.Lambda(lambda images: tf.raw_ops.AdjustContrastv2(images=images, contrast_factor=2.0))
        model = keras.Sequential([keras.Input((2, 2, 3)), contrast, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(np.ones((4, 2, 2, 3)), np.ones((4, 2, 2, 1)), verbose=0)
        """,
    )
    options = "--set=runtime.deterministic=true", "--report=out"
    done = m.tflaunch("run", *options, "train.py", env={"FAKEGPU_IDLE_KERNELS": "1"})
    assert done.returncode == 1
    assert done.stderr.count("Keras does not compile the model with XLA") == 1
    cause, fix = done.stderr.splitlines()[-2:]
    assert cause.endswith("AdjustContrastv2 has no deterministic kernel on a GPU")
    assert "runtime.deterministic: false" in fix
    assert 32 <= json.loads((m.dir / "out/run.json").read_text())["fits"][0]["peak_mib"] < 200
