"""What the record says of the code and the packages that ran."""

import json
from importlib import metadata

import pytest

GIT = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com")


def record(machine, **env):
    assert machine.tflaunch("run", "--report", "out", "job.py", env=env).returncode == 0
    return json.loads((machine.dir / "out/run.json").read_text())


@pytest.mark.parametrize(
    ("edited", "clean"), [("notes.txt", True), ("ignored.py", True), ("job.py", False), ("new/module.py", False)]
)
def test_the_commit_and_whether_the_code_differs_from_it(cpu, edited, clean):
    cpu.write("job.py", "pass")
    cpu.write(".gitignore", "ignored.py")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "first"]):
        cpu.run(*GIT, *arguments)
    cpu.write(edited, "print()")
    assert record(cpu)["commit"] == {"id": cpu.run("git", "rev-parse", "HEAD").stdout.strip(), "clean": clean}


def test_without_a_repository_the_ci_names_the_commit_and_every_package_is_listed(cpu):
    cpu.write("job.py", "pass")
    made = record(cpu, GITHUB_SHA="1a2b")
    assert made["commit"] == {"id": "1a2b", "clean": None}
    assert made["image"] is None
    assert made["packages"]["scikit-learn"] == metadata.version("scikit-learn")
    assert "scikit-learn" not in made["versions"]
