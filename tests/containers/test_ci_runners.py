"""The CI files, and the image entered as each runner enters it. GitLab's is imitated; the driver is simulated."""

import json
import shlex
import shutil

import pytest
import yaml

from tests.containers.conftest import need
from tests.containers.engine import run
from tests.containers.guides import GUIDE_IMAGE, Guide
from tests.containers.jobs import AWKWARD, AWKWARD_ENV, ECHO, GPU_IMAGE, SHARED, add_pytest, awkward_spec, printed
from tests.support import ROOT

RUNNER = "1001:121"
WORKFLOW = ".github/workflows/gpu.yaml"
# The real action needs GitHub's servers.
UPLOAD = """
inputs: {name: {}, path: {}, if-no-files-found: {}}
runs: {using: composite, steps: [{shell: sh, run: 'cp -r "${{ inputs.path }}" uploaded'}]}
"""
TRAINING_TEST = """
import time
import keras, numpy as np

def test_training():
    x = np.random.normal(size=(60, 4))
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
    model.compile(keras.optimizers.SGD({rate}), "mse")
    pause = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: time.sleep({pause}))
    model.fit(x, x, batch_size=2, verbose=0, callbacks=[pause])
    assert {holds}
"""
# Stands in for GitHub's command: `gh run download ID --name NAME --dir DIR`.
GH = 'gh() { [ "$5" = train-record ] && cp uploaded/* "$7"; }'
SHELL_FINDER = "if [ -x /bin/bash ]; then exec /bin/bash; else exec /bin/sh; fi"


def test_actionlint_accepts_our_workflows_and_rendered_ones(actionlint, cpu):
    cpu.write("devices.yaml", awkward_spec("train.py", gpus={"count": "1"}))
    settings = ["--set=deploy.secrets=[TOKEN]", "--set=deploy.volumes=['/srv/data:/data:ro']", "--set=deploy.cpus=2"]
    assert cpu.tflaunch("render", "github", *settings, "-o", "gpu.yaml").returncode == 0
    config = cpu.write("actionlint.yaml", "self-hosted-runner: {labels: [gpu]}")
    run(actionlint, "-config-file", config, cpu.dir / "gpu.yaml", *ROOT.glob(".github/workflows/*.yaml"))


def on_github(box, text, *, with_gpus=True):
    """Through act, in a workspace that belongs to the runner's own user."""
    need("act")
    # Without its header, so that `render --all` leaves this copy alone.
    workflow = text.partition("\n")[2].replace("/run/lock:", f"{box.locks}:")
    box.machine.write("gpu.yaml", workflow if with_gpus else workflow.replace("--gpus all", ""))
    box.machine.write("../upload/action.yml", UPLOAD)
    run("chown", "-R", RUNNER, box.dir)
    box.dir.chmod(0o755)
    done = run(
        *("unshare", "--net", "act", "--workflows=gpu.yaml", "--bind", "--rm", "--pull=false", "--action-offline-mode"),
        *(f"--platform=self-hosted={GPU_IMAGE}", "--container-daemon-socket=-", "--no-cache-server"),
        *("--artifact-server-addr=127.0.0.1", "--cache-server-addr=127.0.0.1"),
        f"--local-repository=actions/upload-artifact@v7={box.dir.parent}/upload",
        f"--env=FAKEGPU_LEDGER={box.machine.ledger}",
        env=box.engine.environ | {"HOME": str(box.root), "ACT_DISABLE_VERSION_CHECK": "1"},
        cwd=box.dir,
        check=False,
    )
    assert {f"{path.lstat().st_uid}:{path.lstat().st_gid}" for path in box.dir.rglob("*")} == {RUNNER}, done.stdout
    done.stderr += done.stdout
    return done, box.dir / "uploaded"


def on_gitlab(box, text, *, with_gpus=True, with_leases=True):
    job = yaml.safe_load(text)["train"]
    assert "$" not in "".join(job["variables"].values())
    exports = [f"export {name}={shlex.quote(value)}" for name, value in job["variables"].items()]
    script = "\n".join(["set -e", *exports, f"cd {SHARED}", *job["script"]])
    done = box.run(
        *["--gpus=all"] * with_gpus,
        *[f"--volume={box.locks}:/run/lock"] * with_leases,
        *("--interactive", job["image"]["name"], "sh", "-c", SHELL_FINDER),
        input=f": | (eval {shlex.quote(script)})\n",
        check=False,
    )
    return done, box.dir / job["artifacts"]["paths"][0]


each_runner = pytest.mark.parametrize(("target", "runner"), [("github", on_github), ("gitlab", on_gitlab)])


def test_the_guide_works_from_start_to_end(box):
    def written(heading, name):
        guide.follow(heading, box.machine)
        return (box.dir / name).read_text()

    guide = Guide("ci.md")
    box.engine.docker("tag", GPU_IMAGE, GUIDE_IMAGE)
    box.machine.write("train.py", ECHO)
    guide.follow("Describe the job and build its image", box.machine)
    github, gitlab = written("Run it on GitHub", WORKFLOW), written("Run it on GitLab", ".gitlab/gpu.yml")
    for runner, text in ((on_gitlab, gitlab), (on_github, github)):
        done, _ = runner(box, text)
        assert done.returncode == 0, done.stderr
        assert printed("ECHO", done.stdout) == [[["--epochs", "1"], {}]]
        assert "tflaunch: warning" not in done.stderr

    expecting = written("Fail when the runner changes", WORKFLOW)
    assert on_github(box, expecting)[0].returncode == 0
    expected = box.dir / "expected-run.json"
    expected.write_text(json.dumps(json.loads(expected.read_text()) | {"driver_version": "570.86.15"}))
    changed, _ = on_github(box, expecting)
    assert bool(changed.returncode), changed.stderr
    assert "driver: expected 570.86.15" in changed.stderr
    guide.follow("Keep the file up to date", box.machine)
    assert guide.commands == {}


def test_a_first_run_becomes_the_baseline_and_a_slow_a_diverging_and_a_broken_commit_fail(box):
    def pushed(rate=0.01, pause=0, holds=True):
        box.machine.write("test_training.py", TRAINING_TEST.format(rate=rate, pause=pause, holds=holds))
        shutil.rmtree(box.dir / "uploaded", ignore_errors=True)
        done, kept = on_github(box, workflow)
        return done, json.loads((kept / "run.json").read_text())["status"]

    add_pytest(box.dir)
    # On the simulated driver, no kernel would compute.
    spec = {"gpus": "none", "report": {"baseline": "baseline.json", "tolerance": {"speed": "80%"}}}
    workflow = box.render(spec, "github", "--", "-m", "pytest", "-q", "test_training.py")

    first, _ = pushed()
    assert "there is no baseline yet" in first.stdout, first.stdout
    accept = first.stdout.partition("as the baseline: ")[2].splitlines()[0]
    box.machine.run("bash", "-c", f"{GH}; {accept}", check=True)
    green, _ = pushed()
    assert green.returncode == 0, green.stderr
    for commit, status, cause in (
        ({"pause": 0.2}, 65, "steps a second went from"),
        ({"rate": 1e9}, 65, "loss is not finite"),
        ({"holds": False}, 1, "1 failed"),
    ):
        red, recorded = pushed(**commit)
        assert red.returncode, red.stderr
        assert recorded == status
        assert cause in red.stdout


@each_runner
def test_the_job_takes_a_gpu_alone_and_keeps_its_record(box, target, runner):
    done, kept = runner(box, box.render({"gpus": {"name": "A100"}}, target, "--", "probe.py"))
    assert done.returncode == 0, done.stderr
    assert printed("PROBE", done.stdout) == [{"gpus": 1, "granted": 4, "limits": []}]
    assert box.machine.contexts() == {2}
    spec = json.loads((kept / "run.json").read_text())["spec"]
    assert spec["runtime"] == {"deterministic": True, "seed": 0}
    assert spec["gpus"]["exclusive"]
    assert spec["gpus"]["wait"]


@each_runner
def test_the_job_fails_without_a_gpu_and_its_record_says_why(box, target, runner):
    done, kept = runner(box, box.render({}, target, "--", "echo.py"), with_gpus=False)
    record = json.loads((kept / "run.json").read_text())
    assert bool(done.returncode), done.stderr
    assert printed("ECHO", done.stdout) == []
    assert record["status"] == 69
    assert "no NVIDIA driver" in record["notes"][0]


@each_runner
def test_awkward_text_reaches_the_program(box, target, runner):
    done, _ = runner(box, box.render(awkward_spec("echo.py", gpus={"count": "1"}), target))
    assert printed("ECHO", done.stdout) == [[AWKWARD, AWKWARD_ENV]], done.stderr


def test_a_gitlab_runner_that_shares_no_leases_is_told_so(box):
    done, _ = on_gitlab(box, box.render({"gpus": 1}, "gitlab"), with_leases=False)
    assert done.returncode == 69
    assert "mount /run/lock" in done.stderr
