"""What a Job leaves beside its code. tests/containers/test_kubelet.py has it in a real pod."""

from pathlib import Path

import pytest

from tflaunch.launch.pod_files import PodFiles
from tflaunch.protocol.errors import TflaunchError


def after_a_job(machine, *mounts):
    for name in ("train.py", "notes.txt"):
        machine.write(name, "as built")
    files = PodFiles(machine.dir, {Path("/"), *(machine.dir / name for name in mounts)})
    for name in ("notes.txt", "logs/0.csv", "__pycache__/a.pyc", "outputs/model.keras", "data/cache"):
        machine.write(name, "new")
    return files


def test_only_what_is_new_and_on_no_volume_is_copied(cpu):
    after_a_job(cpu, "outputs", "data").keep("pod")
    copies = cpu.dir / "outputs/pod"
    assert {str(path.relative_to(copies)): path.read_text() for path in copies.rglob("*.*")} == {
        "notes.txt": "new",
        "logs/0.csv": "new",
    }
    assert not (copies / "data").exists()


def test_a_working_folder_on_a_volume_needs_no_copy(cpu):
    after_a_job(cpu, ".", "outputs").keep("pod")
    assert not (cpu.dir / "outputs/pod").exists()


def test_without_a_claim_the_lost_files_are_named(cpu, capfd):
    after_a_job(cpu, "data").keep("pod")
    assert "loses logs/0.csv, notes.txt, outputs/model.keras" in capfd.readouterr().err


def test_a_copy_that_fails_is_an_error(cpu):
    files = after_a_job(cpu, "outputs", "data")
    cpu.write("outputs/pod", "in the way")
    with pytest.raises(TflaunchError, match=r"cannot copy logs/0\.csv"):
        files.keep("pod")
