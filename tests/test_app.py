"""The app and its examples, each with its own spec."""

import json
import re
import shutil
import sysconfig

import h5py
import numpy as np
import pytest

from tests.support import ON_SOME_CPUS, ROOT

EXAMPLES = ROOT / "app/examples"


def accuracy(finished):
    assert finished.returncode == 0, finished.stderr
    return float(re.search(r"held-out accuracy: (\S+)", finished.stdout)[1])


def example(machine, name, *options):
    return machine.tflaunch("run", *options, EXAMPLES / name / "main.py")


@pytest.mark.slow
def test_the_app_insists_on_a_gpu_and_its_laptop_profile_trains_without(cpu):
    assert cpu.tflaunch("run", ROOT / "app/train.py").returncode == 69
    finished = cpu.tflaunch("run", "--profile", "laptop", ROOT / "app/train.py")
    assert accuracy(finished) >= 0.95
    assert (cpu.dir / "outputs/model.keras").exists()
    others = [line for line in finished.stderr.splitlines() if not line.startswith("tflaunch: ")]
    assert [line for line in others if not ON_SOME_CPUS.search(line)] == []


def test_every_example_has_a_test():
    assert {f"test_{folder.name}" for folder in EXAMPLES.iterdir()} <= globals().keys()


@pytest.mark.slow
def test_one_gpu(machine):
    mixed = machine("mixed4")
    assert re.fullmatch(r"/physical_device:GPU:0 NVIDIA A100\S+\n.*GPU:0\n", example(mixed, "one_gpu").stdout)
    assert mixed.contexts() == {2}


@pytest.mark.slow
def test_mirrored(machine):
    mixed = machine("mixed4")
    planned = mixed.tflaunch("plan", EXAMPLES / "mirrored/main.py").stdout
    assert re.search(r"/GPU:0 = GPU 0 .*/GPU:1 = GPU 2 .*strategy mirrored", planned, re.DOTALL)
    # The simulated driver runs no kernels, so the training is on logical CPUs.
    finished = example(mixed, "mirrored", "--profile", "laptop")
    assert float(finished.stdout.split()[1]) < 0.001
    assert "fit runs on 2 replicas" in finished.stderr


@pytest.mark.slow
@pytest.mark.full
def test_own_loop(cpu):
    def train(*options):
        finished = example(cpu, "own_loop", "--gpus", "none", *options)
        assert finished.returncode == 0, finished.stderr
        assert "warning" not in finished.stderr
        with h5py.File(cpu.dir / "model.weights.h5") as saved:
            weights = [each[()].ravel() for layer in saved["layers"].values() for each in layer["vars"].values()]
        (cpu.dir / "model.weights.h5").unlink()
        printed = json.loads(finished.stdout.removeprefix("[worker 0]"))
        return printed["replicas"], printed["losses"], np.concatenate(weights)

    replicas, losses, weights = train()
    assert replicas == 1
    assert len(weights) == 97
    assert losses[-1] < losses[0]
    # Of four replicas, one has no row of the last batch.
    for options, count in [(["--profile", "laptop"], 2), (["--profile", "laptop", "--set", "workers=2"], 4)]:
        assert train(*options) == (count, pytest.approx(losses, abs=1e-5), pytest.approx(weights, abs=1e-5))


@pytest.mark.slow
@pytest.mark.full
def test_memory_limit(machine):
    mixed = machine("mixed4")
    assert example(mixed, "memory_limit").stdout == "64 MiB fits\n3200 MiB does not fit\n"
    assert 64 <= mixed.taken_mib(2) <= 3072


@pytest.mark.slow
def test_placed_layers(machine):
    mixed = machine("mixed4")
    # On the simulated driver it gets as far as its first kernel.
    assert re.match(r"kernels on \S+GPU:0 and \S+GPU:1", example(mixed, "placed_layers").stdout)
    assert mixed.taken_mib(2) > 0 < mixed.taken_mib(0)
    assert example(mixed, "placed_layers", "--gpus", "none").stdout.endswith("output of shape (4, 2)\n")


@pytest.mark.slow
def test_prefetch(machine):
    mixed = machine("mixed4")
    assert re.fullmatch(r"(\(32,\) on \S+GPU:0\n){2}", example(mixed, "prefetch").stdout)
    assert mixed.taken_mib(2) > 0


@pytest.mark.slow
def test_v1_session(machine):
    mixed = machine("mixed4")
    lines = example(mixed, "v1_session").stdout.splitlines()
    assert lines[0] == "[1. 2. 3.]"
    assert lines[-1] == "GPU 1024 MiB"
    assert mixed.contexts() == {2}


@pytest.mark.slow
def test_cpu_fallback(cpu):
    finished = example(cpu, "cpu_fallback")
    assert finished.stdout.endswith("CPU:0\n")
    assert "running on the CPU" in finished.stderr


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.full)])
def test_installed_outside_the_checkout_it_trains_the_app(cpu, source):
    def succeed(*command):
        finished = cpu.run(*command)
        assert finished.returncode == 0, finished.stderr

    if source == "wheel":
        succeed("python", "-m", "build", "--no-isolation", "--outdir", "dist", ROOT)
    succeed("python", "-m", "venv", "--without-pip", "fresh")
    requirement = next(cpu.dir.glob("dist/*.whl")) if source == "wheel" else f"git+file://{ROOT}"
    succeed("python", "-m", "pip", "--python", "fresh/bin/python", "install", "--no-deps", requirement)
    # The dependencies are borrowed, to spare a second TensorFlow. The checkout's own tflaunch does not come with them.
    site = next(cpu.dir.glob("fresh/lib/*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("platlib"))
    shutil.copytree(ROOT / "app", cpu.dir / "app")
    assert str(site) in cpu.run("fresh/bin/python", "-c", "import tflaunch; print(tflaunch.__file__)").stdout
    assert (site / "tflaunch.pth").exists()
    assert accuracy(cpu.run("fresh/bin/tflaunch", "run", "--profile", "laptop", "app/train.py")) >= 0.95
