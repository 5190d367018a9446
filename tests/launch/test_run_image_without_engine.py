"""What `run --image` says before any container exists. tests/containers has the rest."""

import socket

import pytest


def run(machine, address, *arguments, **options):
    env = {"DOCKER_HOST": address, "DOCKER_CONFIG": machine.root}
    return machine.tflaunch("run", "--image", "train:1", *arguments, "--", "true", env=env, **options)


def test_an_engine_that_is_not_running(cpu):
    done = run(cpu, f"unix://{cpu.root}/absent.sock")
    assert (done.returncode, "does not answer" in done.stderr, "systemctl" in done.stderr) == (69, True, True)


def test_an_engine_elsewhere_is_refused_without_a_call(cpu):
    with socket.create_server(("127.0.0.2", 0)) as server:
        done = run(cpu, "tcp://{}:{}".format(*server.getsockname()))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert (done.returncode, "another machine" in done.stderr) == (2, True)


def test_a_missing_volume_is_named(cpu):
    done = run(cpu, f"unix://{cpu.root}/absent.sock", "--set", "deploy.volumes=['./data:/data']")
    assert (done.returncode, f"{cpu.dir}/data does not exist" in done.stderr) == (78, True)


def test_the_root_folder_is_never_mounted(cpu):
    done = run(cpu, f"unix://{cpu.root}/absent.sock", cwd="/")
    assert (done.returncode, "would hide" in done.stderr) == (2, True)
