"""Running tests/resumable.py, and reading what it prints."""

import json

from tests.support import ROOT

JOB = ROOT / "tests/resumable.py"
SAVING = ["run", "--set", "checkpoint.dir=saved"]


def learnt(finished, status=0):
    assert finished.returncode == status, finished.stderr
    return json.loads("{" + finished.stdout.splitlines()[-1].partition("{")[2])


def steps(output, worker=0):
    lines = (line.removeprefix(f"[worker {worker}] ") for line in output.splitlines())
    return [line for line in lines if line.startswith(("first", "second"))]


def all_steps(epochs=3):
    stages = {"first": 2, "second": epochs}
    return [f"{stage} {epoch} {step}" for stage in stages for epoch in range(stages[stage]) for step in range(4)]
