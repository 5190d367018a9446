"""Running tests/resumable.py and the scripts in jobs/, and reading what they print."""

import dataclasses
import json
import shlex

from tests.support import ROOT, TIMEOUT

JOB = ROOT / "tests/resumable.py"
JOBS = ROOT / "tests/inside/resume/jobs"
SAVING = ["run", "--set", "checkpoint.dir=saved"]


def learnt(finished, status=0):
    assert finished.returncode == status, finished.stderr
    return json.loads("{" + finished.stdout.splitlines()[-1].partition("{")[2])


def stopping(*options):
    """The arguments for `Machine.run` that have resumable.py stop, without making it another job."""
    return {"env": {"STOPPING": shlex.join(map(str, options))}}


def steps(output, worker=0):
    lines = (line.removeprefix(f"[worker {worker}] ") for line in output.splitlines())
    return [line for line in lines if line.startswith(("first", "second"))]


def all_steps(epochs=3):
    stages = {"first": 2, "second": epochs}
    return [f"{stage} {epoch} {step}" for stage in stages for epoch in range(stages[stage]) for step in range(4)]


@dataclasses.dataclass
class Outcome:
    """What one scenario of a script in jobs/ did in one run."""

    status: int | None = None
    result: object = None
    steps: list = dataclasses.field(default_factory=list)
    decoded: int = 0
    said: str = ""


def outcomes(machine, command, script, names, status=0, **options):
    finished = machine.run(*command, JOBS / script, *names, timeout=TIMEOUT + 30 * len(names), **options)
    assert finished.returncode == status, finished.stderr
    said = dict(part.split("\n", 1) for part in finished.stderr.split("==== ")[1:])
    found = {name: Outcome(said=said[name]) for name in names}
    for name, kind, value in map(json.loads, finished.stdout.splitlines()):
        if kind == "step":
            found[name].steps.append(value)
        elif kind == "decoded":
            found[name].decoded += value
        else:
            setattr(found[name], kind, value)
    return found


def stopped_and_resumed(machine, script, names, env=None):
    """Each scenario's outcomes: under plain Python, when it is stopped, and when it is run again."""
    env, saving = env or {}, ["tflaunch", *SAVING, "--set", "deploy.grace=8s"]
    # An older release's environment has no tflaunch for a script to import.
    paths = filter(None, [(unsaved := machine(None)).env.get("PYTHONPATH"), str(ROOT / "src")])
    plain = outcomes(unsaved, ["python"], script, names, env=env | {"PYTHONPATH": ":".join(paths)})
    stopped = outcomes(cpu := machine(None), saving, script, names, env=env | {"STOP": "1"})
    resumed = outcomes(cpu, saving, script, names, env=env)
    return {name: (plain[name], stopped[name], resumed[name]) for name in names}
