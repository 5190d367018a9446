"""`run --expect`, on the simulated driver."""

import json

import pytest

from tests.report.test_record import VERSION_1
from tests.simulator import gpu_line


def expecting(m, path, *options, **env):
    return m.tflaunch("run", "-q", "--expect", path, *options, "--", "python", "-c", "print('started')", env=env)


@pytest.fixture
def recorded(machine):
    m = machine([gpu_line(0), gpu_line(1)])
    m.tflaunch("run", "--gpus", "device=0", "--report", ".", "--", "python", "-c", "", check=True)
    return m


def test_another_gpu_of_the_same_model_passes(recorded):
    result = expecting(recorded, "run.json", "--gpus", "device=1")
    assert result.returncode == 0
    assert result.stdout == "started\n"
    assert result.stderr == ""


def test_every_difference_is_listed_and_nothing_starts(recorded, machine):
    record = json.loads((recorded.dir / "run.json").read_text())
    keras = record["versions"]["keras"]
    record["versions"] |= {"keras": "3.0.0", "nvidia-gone-cu12": "1.0"}
    other = machine([gpu_line(0, "Tesla T4"), gpu_line(1, "Tesla T4")])
    result = expecting(other, other.write("run.json", json.dumps(record)).name, FAKEGPU_DRIVER="570.1")
    assert result.returncode == 69
    assert result.stdout == ""
    assert result.stderr.splitlines()[1:-1] == [
        "  GPUs: expected 1 x NVIDIA A100-SXM4-80GB, found 2 x Tesla T4",
        "  driver: expected 580.95.05, found 570.1",
        f"  keras: expected 3.0.0, found {keras}",
        "  nvidia-gone-cu12: expected 1.0, found none",
    ]


def test_falling_back_to_the_cpu_is_a_difference_also_to_plan_and_doctor(recorded, cpu):
    cpu.write("devices.yaml", f"{{gpus: {{fallback: cpu}}, report: {{expect: {recorded.dir}/run.json}}}}")
    for command in (["run", "--", "true"], ["plan"], ["doctor"]):
        result = cpu.tflaunch(*command)
        assert result.returncode == 69
        assert "GPUs: expected 1 x NVIDIA A100-SXM4-80GB, found no GPU" in result.stdout + result.stderr


def test_a_version_1_record_is_read_as_an_editor_saved_it_and_deleted_keys_are_not_compared(machine):
    m = machine("dgx8")
    record = json.loads(VERSION_1.read_text())
    del record["versions"]
    (m.dir / "run.json").write_text(json.dumps(record, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert expecting(m, "run.json", "--gpus", "count=2").returncode == 0
    assert "expected 2 x NVIDIA H100 80GB HBM3, found 3 x" in expecting(m, "run.json", "--gpus", "count=3").stderr


@pytest.mark.parametrize(
    ("path", "text", "cause"),
    [
        ("gone.json", None, "No such file"),
        (".", None, "run.json: No such file"),
        ("/dev/zero", None, "over 16 MiB"),
        ("run.json", '{"version": 1, "gpus": [', "not the record of a run"),
        ("run.json", '{"version": 1}', "names no GPUs, driver or versions"),
        ("run.json", '{"version": 2, "gpus": 5}', "version 2; allowed: 1"),
    ],
)
def test_a_record_that_cannot_be_read_is_a_bad_spec(cpu, path, text, cause):
    if text:
        cpu.write(path, text)
    result = expecting(cpu, path)
    assert result.returncode == 78
    assert result.stdout == ""
    assert cause in result.stderr
