"""Real servers for the container tests. They need root, and the programs that .ci/run installs."""

import os
import shutil

import pytest

from tests import simulator
from tests.containers.cdi_engines import NewerDocker, Podman
from tests.containers.cluster import Cluster
from tests.containers.engine import HOME, Engine
from tests.containers.jobs import CPU_IMAGE, GPU_IMAGE, SMALL_IMAGE, Box
from tests.namespaces import require
from tests.support import ROOT, wait_until

CONTROL_PLANE = ("etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager", "kubectl", "openssl", "ip")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(ROOT / "tests/containers"):
            item.add_marker(pytest.mark.slow)
            # The engines have one socket and one folder of images, so one process takes all their tests.
            item.add_marker(pytest.mark.xdist_group("engines"))


def running(server):
    try:
        server.start()
        yield server
    finally:
        server.stop()


def need(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    require(not missing, f"{', '.join(missing)}; see .ci/run")
    require(os.geteuid() == 0, "root for these tests")


@pytest.fixture(scope="session")
def engine():
    """An engine with the simulated container toolkit, and both images built from this checkout."""
    need("dockerd", "docker-compose", "debootstrap", "ip", "iptables")
    started = Engine(simulator.build(HOME / "driver"))
    started.start(online=True)
    try:
        started.build(CPU_IMAGE, ROOT, "--target", "cpu")
        started.build(GPU_IMAGE, ROOT)
        started.build(SMALL_IMAGE, ROOT, "--target", "tools")
        started.stop()
        started.start()
        yield started
    finally:
        started.stop()


@pytest.fixture
def box(engine, tmp_path):
    """The engine on the host mixed4, with a folder that every container can write. Leaves no container or volume."""
    made = Box(engine, tmp_path)
    yield made
    if left := engine.containers():
        engine.docker("rm", "--force", *left)
    engine.docker("volume", "prune", "--force")
    engine.docker("network", "prune", "--force")


@pytest.fixture
def host(box):
    """The box's command line. Whatever a test starts there must leave no container."""
    yield box.machine
    box.machine.close()
    wait_until(lambda: not box.engine.containers())


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    need(*CONTROL_PLANE)
    yield from running(Cluster(tmp_path_factory.mktemp("cluster")))


@pytest.fixture
def cluster(control_plane):
    """The control plane with a new, restricted namespace. Its pods give their GPUs back when the test ends."""
    control_plane.enter_new_namespace()
    yield control_plane
    control_plane.empty_namespace()


@pytest.fixture(scope="module", params=[Podman, pytest.param(NewerDocker, marks=pytest.mark.full)])
def cdi_engine(request, engine, tmp_path_factory):
    need("podman", "tini", "tini-static")
    yield from running(request.param(tmp_path_factory.mktemp("cdi"), engine))


@pytest.fixture
def actionlint():
    need("actionlint")
    return "actionlint"
