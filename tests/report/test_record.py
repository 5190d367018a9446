"""`run --report` through the real command, on the simulated driver."""

import json
import signal
import time
from pathlib import Path

import msgspec
import pytest
import yaml

from tests.namespaces import after_mounts
from tests.simulator import gpu_line
from tests.simulator.programs import HOLD
from tests.support import wait_until
from tflaunch.plan.model import PlannedGpu
from tflaunch.report.history import MAX_POINTS, History
from tflaunch.report.model import RunRecord
from tflaunch.report.recorder import SILENCE_S
from tflaunch.report.redact import Redactor
from tflaunch.report.sampler import Reading

VERSION_1 = Path(__file__).with_name("run-v1.json")
# What the simulated driver keeps of an 80 GiB GPU.
RESERVED_MIB = 640
SAMPLED = "nvmlDeviceGetUtilizationRates"


def record_in(m, folder="out"):
    return json.loads((m.dir / folder / "run.json").read_text())


def working(m, mib, *options, **env):
    """A reported job that holds so much on its first GPU."""
    job = m.start("run", *options, "--report", "out", m.write("work.py", HOLD), mib, env=env)
    assert job.stdout.readline() == "0\n"
    return job


def finish(job):
    job.stdin.close()
    assert job.wait() == 0


@pytest.mark.versions(keras=False)
@pytest.mark.slow
def test_the_record_has_what_is_needed_to_repeat_a_tensorflow_run(machine):
    m = machine("mixed4")
    m.write("devices.yaml", "{gpus: [2], report: {dir: out}, profiles: {ci: {runtime: {seed: 7}}}}")
    m.write(
        "train.py",
        """
        import os, time, tensorflow as tf
        os.chdir("/")
        kept = tf.identity(tf.constant([0.0] * 2**20))
        time.sleep(1)
        import keras
        print(tf.__version__, keras.__version__)
        """,
    )
    result = m.tflaunch("run", "--profile", "ci", "--set", "memory.limit=1GiB", "train.py", "--epochs", "5")
    record = record_in(m)
    [gpu] = record["gpus"]
    assert result.returncode == 0
    assert record["version"] == 1
    assert record["status"] == 0
    assert record["seed"] == 7
    assert record["command"][1:] == ["train.py", "--epochs", "5"]
    assert record["driver_version"] == "580.95.05"
    assert record["profile"] == "ci"
    assert [record["versions"][name] for name in ("tensorflow", "keras")] == result.stdout.split()
    assert gpu["uuid"] == m.uuid(2)
    assert gpu["limit_mib"] == 1024
    assert gpu["idle"] is False
    assert gpu["peak_memory_mib"] == int(m.taken_mib(2))
    assert gpu["peak_measured_by"] == "process"
    assert record["peak_host_memory_mib"] > 200

    m.write("again.yaml", yaml.safe_dump(record["spec"]))
    again = json.loads(m.tflaunch("plan", "--json", "--spec", "again.yaml").stdout)
    assert again["gpus"][0]["uuid"] == m.uuid(2)
    assert again["gpus"][0]["limit_mib"] == 1024
    assert again["env"]["PYTHONHASHSEED"] == "7"


def test_an_idle_gpu_is_pointed_out_and_another_jobs_memory_is_not_counted(machine):
    m = machine([gpu_line(0, used=5000), gpu_line(1), gpu_line(2, used=40000)])
    summary = m.write("summary.md", "earlier step\n")
    job = working(m, 2048, "--gpus", "0,1,2", GITHUB_STEP_SUMMARY=summary)
    m.spawn("python", "-c", HOLD, 9000, env={"CUDA_VISIBLE_DEVICES": m.uuid(0)}).stdout.readline()
    m.await_calls(SAMPLED, 10, gpu=0)
    finish(job)
    used, idle, busy_with_others = record_in(m)["gpus"]
    assert used["peak_memory_mib"] == 2048
    assert used["idle"] is False
    assert max(memory for _, memory, _ in used["history"]) == RESERVED_MIB + 5000 + 2048 + 9000
    assert idle["idle"] is True
    assert busy_with_others["idle"] is True
    assert (
        "GPU 1 (NVIDIA A100-SXM4-80GB), GPU 2 (NVIDIA A100-SXM4-80GB) sat idle"
        in (m.dir / "out/report.html").read_text()
    )
    text = summary.read_text().replace("\\", "")
    assert text.startswith("earlier step\n\n### tflaunch: Succeeded in ")
    assert "sat idle" in text
    assert "| GPU 0 (NVIDIA A100-SXM4-80GB) | /GPU:0 | 2,048 MiB |" in text


def test_a_slice_is_read_by_itself_and_hidden_processes_fall_back_to_the_gpu(machine):
    m = machine("mig3")
    m.fail("nvmlDeviceGetComputeRunningProcesses", 3)
    job = working(m, 1000, "--gpus", m.uuid("0:1"))
    m.await_calls(SAMPLED, 10)
    finish(job)
    [gpu] = record_in(m)["gpus"]
    assert gpu["peak_memory_mib"] == 1000
    assert gpu["peak_measured_by"] == "card"
    assert gpu["mean_utilization"] is None
    assert gpu["idle"] is False


@pytest.mark.parametrize(
    ("script", "code", "status", "headline"),
    [("exit 3", 3, 3, "Failed with status 3"), ("kill -KILL $$", -signal.SIGKILL, 137, "Stopped by SIGKILL")],
)
def test_the_status_is_recorded_and_passed_on(cpu, script, code, status, headline):
    assert cpu.tflaunch("run", "--report", "out", "--", "sh", "-c", script).returncode == code
    assert record_in(cpu)["status"] == status
    assert record_in(cpu)["gpus"] == []
    assert headline in (cpu.dir / "out/report.html").read_text()


def test_a_killed_launcher_leaves_an_unfinished_record_and_no_sampler(machine):
    m = machine("mixed4")
    job = m.start("run", "--report", "out", "--", "cat")
    wait_until((m.dir / "out/report.html").exists)
    listing = Path(f"/proc/{job.pid}/task/{job.pid}/children")
    children = wait_until(lambda: len(pids := listing.read_text().split()) == 3 and pids)
    job.kill()
    job.wait()
    wait_until(lambda: not any(m.run("cat", f"/proc/{pid}/cmdline").stdout for pid in children))
    assert record_in(m)["status"] is None


@pytest.mark.parametrize(
    ("code", "calls", "seconds", "note"),
    [
        (15, 3, 0, "fallen off the bus"),
        ("crash", 1, 1, "no readings after"),
        ("hang", 1, SILENCE_S + 0.5, "no readings after"),
    ],
)
def test_an_nvml_fault_in_mid_run_never_ends_the_training(machine, code, calls, seconds, note):
    m = machine([gpu_line(0)])
    job = working(m, 2048)
    m.await_calls(SAMPLED, 3)
    m.await_calls(SAMPLED, calls, code)
    time.sleep(seconds)
    assert job.poll() is None
    finish(job)
    record = record_in(m)
    assert note in record["notes"][0]
    assert record["status"] == 0
    assert record["gpus"][0]["peak_memory_mib"] == 2048


@pytest.mark.parametrize(
    ("stage", "reason"),
    [
        ("mount -t tmpfs -o ro none out", "Read-only file system"),
        ("mount -t tmpfs -o size=4k none out; head -c 4096 /dev/zero >out/filler", "No space left on device"),
        ("rmdir out; : >out", "File exists"),
    ],
)
def test_a_disk_that_cannot_be_written_never_ends_the_training(machine, stage, reason):
    m = machine([gpu_line(0)])
    (m.dir / "out").mkdir()
    command = 'tflaunch run -q --report out work.py 1; echo "status $?"; ls -A out'
    m.write("work.py", HOLD)
    result = m.run(*after_mounts(stage), "sh", "-c", command, env={"GITHUB_STEP_SUMMARY": "/dev/full"})
    assert result.stdout.startswith("0\nstatus 0\n")
    assert "partial" not in result.stdout
    assert result.stderr.splitlines() == [
        f"tflaunch: warning: cannot write the report in {m.dir}/out: {reason}",
        "tflaunch: warning: cannot write GitHub's step summary: No space left on device",
    ]


def test_a_write_that_never_returns_does_not_keep_the_job_from_ending(cpu):
    cpu.run("mkfifo", "summary", check=True)
    result = cpu.tflaunch("run", "--report", "out", "--", "true", env={"GITHUB_STEP_SUMMARY": "summary"})
    assert result.returncode == 0
    assert "the report is unfinished" in result.stderr


def test_secrets_stay_out_of_every_file(cpu):
    cpu.write(
        "devices.yaml",
        """
        env: {WANDB_API_KEY: secret-1, DATABASE: "postgres://ann:secret-2@db/runs", LEARNING_RATE: 0.01}
        deploy: {compose: {patch: {x: secret-3}}, secrets: [TF_LOGIN]}
        """,
    )
    env = {
        "HF_TOKEN": "secret-4",
        "TF_HUB_password": "secret-5",
        "TF_VAR_database": "secret-8",
        "TF_LOGIN": "secret-9",
        "UNRELATED": "secret-6",
        "GITHUB_STEP_SUMMARY": "out/md",
    }
    arguments = ["--login=secret-4", "--password", "secret-7", "--max-tokens", "512"]
    cpu.tflaunch("run", "--report", "out", "--", "true", *arguments, env=env, check=True)
    written = [path.read_text().replace("\\", "") for path in (cpu.dir / "out").iterdir()]
    assert len(written) == 3
    assert not any("secret-" in text for text in written)
    record = record_in(cpu)
    assert record["command"] == ["true", "--login=[hidden]", "--password", "[hidden]", "--max-tokens", "512"]
    assert list(record["spec"]["env"].values()) == ["[hidden]", "postgres://[hidden]@db/runs", "0.01"]


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("--api-key=two words", "--api-key=[hidden]"),
        (
            "PGPASSWORD='a b' train --token abc --tokenizer bert",
            "PGPASSWORD=[hidden] train --token [hidden] --tokenizer bert",
        ),
        ("s3://bucket/data?sig=abc&part=2", "s3://bucket/data?sig=[hidden]&part=2"),
        ('{"client_secret": "a b", "lr": 1}', '{"client_secret": [hidden], "lr": 1}'),
        ("token=key=abc rest", "token=[hidden] rest"),
        ("Authorization: Bearer abc", "Authorization: Bearer [hidden]"),
        ("use ghp_" + "a1" * 18, "use [hidden]"),
        ("--monkey=1 --passes 3 --keyword x /home/ann", "--monkey=1 --passes 3 --keyword x /home/ann"),
    ],
)
def test_what_looks_secret_in_an_argument(text, kept):
    assert Redactor({"PWD": "/home/ann", "USE_AUTH": "1"}).command([text]) == [kept]


def test_a_long_run_keeps_few_points_and_its_peak():
    unknown = dict.fromkeys(PlannedGpu.__struct_fields__)
    history = History(PlannedGpu(**unknown), used_before_mib=100)
    for count in range(50_000):
        history.add(count / 4, Reading(9000 if count == 12_345 else 500, 80 if count % 2 else 0))
    record = history.record()
    assert MAX_POINTS / 2 <= len(record.history) <= MAX_POINTS
    assert record.peak_memory_mib == 8900
    assert record.mean_utilization == 40
    assert max(point.memory_mib for point in record.history) == 9000
    assert record.history[-1].seconds == 49_999 / 4


def test_a_record_still_has_every_key_of_version_1(machine):
    m = machine([gpu_line(0)])
    m.tflaunch("run", "--report", "out", "--", "true", check=True)
    first, now = json.loads(VERSION_1.read_text()), record_in(m)
    assert first.keys() <= now.keys()
    assert first["gpus"][0].keys() <= now["gpus"][0].keys()
    assert msgspec.convert(first, RunRecord).gpus[1].idle
