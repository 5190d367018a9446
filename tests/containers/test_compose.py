"""The Compose files on a real engine. The driver is simulated; training runs on the CPU."""

import json
import re
import shutil

import h5py
import numpy as np
import pytest

from tests.containers.jobs import AWKWARD, AWKWARD_ENV, CPU_IMAGE, GPU_IMAGE, SHARED, accuracy, awkward_spec, printed
from tests.support import ROOT, wait_until

# Each example: its host, the GPUs that get a context, and what each service's probe sees.
EXAMPLES = {
    ".": ("mixed4", {0}, [{"gpus": 1, "granted": 1, "limits": [3072]}]),
    "mirrored": ("mixed4", {1, 2}, [{"gpus": 2, "granted": 2, "limits": []}]),
    "shared-card": ("mixed4", {2}, [{"gpus": 1, "granted": 1, "limits": [mib]} for mib in (8192, 20480)]),
    "workers": ("mixed4", {2, 3}, [{"gpus": 1, "granted": 1, "limits": []}] * 2),
    "by-model": ("mixed4", {2}, [{"gpus": 1, "granted": 4, "limits": []}]),
    "by-uuid": ("mixed4", {2}, [{"gpus": 1, "granted": 1, "limits": []}]),
    "mig": ("mig3", {"0:3"}, [{"gpus": 1, "granted": 3, "limits": []}]),
}
IN_A_KERNEL = """
import json, os, urllib.request, jupyter_client
url = "http://127.0.0.1:8888/api/kernels?token=" + os.environ["JUPYTER_TOKEN"]
kernel = json.load(urllib.request.urlopen(url, b"{}"))
client = jupyter_client.BlockingKernelClient(connection_file=jupyter_client.find_connection_file(kernel["id"]))
client.load_connection_file()
client.wait_for_ready(60)
client.execute_interactive("%run /shared/probe.py", timeout=120)
"""


class Project:
    """Compose files with one more laid over them, which adds the shared folder and gives the leases a new home."""

    def __init__(self, box, *files, command=None, env=None):
        self.box, self.env = box, env
        self.options = ["--project-name=test", *(f"--file={file}" for file in files)]
        extra = {"volumes": [box.mount, f"{box.locks}:/run/lock"], "environment": box.env}
        services = dict.fromkeys(self.config()["services"], extra | ({"command": command} if command else {}))
        self.options.append(f"--file={box.machine.write('extra.json', json.dumps({'services': services}))}")

    def __call__(self, *arguments, **options):
        return self.box.engine.compose(*self.options, *arguments, env=self.env, **options)

    def config(self):
        return json.loads(self("config", "--format=json").stdout)

    def statuses(self):
        return [self.box.engine.inspect(name)["State"]["ExitCode"] for name in self("ps", "-aq").stdout.split()]

    def up(self):
        """Run every service to its end, and return their output."""
        done = self("up", "--no-build")
        output = done.stdout + done.stderr
        assert set(self.statuses()) == {0}, output
        return output


def rendered(box, spec, *flags, name="compose.yaml", **options):
    box.render(spec, "compose", "-o", name, *flags)
    return Project(box, box.dir / name, **options)


def test_every_example_is_tested():
    folders = {str(path.parent.relative_to(ROOT / "compose")) for path in ROOT.glob("compose/**/compose.yaml")}
    assert folders == {*EXAMPLES, "notebook"}


@pytest.mark.parametrize(
    "example",
    [name if name in (".", "workers", "mig") else pytest.param(name, marks=pytest.mark.full) for name in EXAMPLES],
)
def test_tensorflow_sees_just_the_gpus_of_the_example(box, example):
    host, gpus, seen = EXAMPLES[example]
    if host != "mixed4":
        box.use_host(host)
    output = Project(box, ROOT / "compose" / example / "compose.yaml", command=[f"{SHARED}/probe.py"]).up()
    assert sorted(printed("PROBE", output), key=lambda probe: probe["limits"]) == seen
    assert box.machine.contexts() == gpus
    assert "differs" not in output


@pytest.mark.full
def test_the_notebooks_kernels_get_its_gpu_and_limit(box):
    with box.engine.restarted(online=True):
        box.engine.build("tflaunch:notebook", ROOT / "compose/notebook")
    file = ROOT / "compose/notebook/compose.yaml"
    assert "JUPYTER_TOKEN" in box.engine.compose("--file", file, "config", check=False).stderr
    project = Project(box, file, env={"JUPYTER_TOKEN": "a-token"})
    project("up", "--no-build", "--detach")
    wait_until(lambda: "is running at" in project("logs").stdout)
    output = project("exec", "-T", "notebook", "python", "-", input=IN_A_KERNEL).stdout
    assert printed("PROBE", output) == [{"gpus": 1, "granted": 4, "limits": [20480]}]
    assert box.machine.contexts() == {2}


def test_gpu_2_gets_the_tensor_under_the_limit(box):
    spec = {"gpus": [2], "memory": {"limit": "256MiB", "growth": False}, "deploy": {"command": f"{SHARED}/probe.py"}}
    assert printed("PROBE", rendered(box, spec).up()) == [{"gpus": 1, "granted": 1, "limits": [256]}]
    assert box.machine.contexts() == {2}
    assert box.machine.taken_mib(2) == 256


def test_the_file_for_machines_without_a_gpu_trains_the_app(box):
    with box.engine.restarted(hook=False):
        project = Project(box, ROOT / "compose/compose.cpu.yaml")
        assert accuracy(project.up()) >= 0.95
        project("cp", "train:/app/outputs", box.dir)
    assert (box.dir / "outputs/model.keras").exists()


def test_workers_that_choose_by_count_get_different_gpus(box):
    box.machine.write("hold.sh", "echo GPU $CUDA_VISIBLE_DEVICES; sleep 5")
    output = rendered(box, {"gpus": 1, "workers": 2, "deploy": {"command": f"sh {SHARED}/hold.sh"}}).up()
    assert len(set(re.findall(r"GPU (GPU-\S+)", output))) == 2


def test_an_override_replaces_the_gpus(box):
    show = {"command": ["cat", "/etc/fakegpu-host.txt"]}
    box.render({"gpus": [0, 1], "deploy": show}, "compose", "-o", "compose.yaml")
    box.render({"gpus": [3], "deploy": show}, "compose", "-o", "compose.override.yaml")
    project = Project(box, box.dir / "compose.yaml", box.dir / "compose.override.yaml")
    assert len(project.config()["services"]["train"]["deploy"]["resources"]["reservations"]["devices"]) == 1
    assert re.findall(r"\|(GPU-[^|]+)\|", project.up()) == [box.machine.uuid(3)]


def test_a_hand_written_file_names_gpus_by_the_hosts_indices(box):
    devices = [{"driver": "nvidia", "device_ids": ["2", "3"], "capabilities": ["gpu"]}]
    service = {
        "image": GPU_IMAGE,
        "environment": {"TFLAUNCH_SPEC_YAML": "gpus: [2]"},
        "command": ["--", "printenv", "NVIDIA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"],
        "deploy": {"resources": {"reservations": {"devices": devices}}},
    }
    output = Project(box, box.machine.write("compose.yaml", json.dumps({"services": {"train": service}}))).up()
    assert re.findall(r"\| (void|GPU-\S+)$", output, re.MULTILINE) == ["void", box.machine.uuid(2)]


def test_a_changed_spec_recreates_the_container(box):
    def container_for(limit):
        project = rendered(box, {"gpus": [2], "memory": {"limit": limit}})
        project("create")
        return project("ps", "-aq").stdout

    assert container_for("1GiB") == container_for("1GiB") != container_for("2GiB")


def test_awkward_text_reaches_the_program(box):
    output = rendered(box, awkward_spec(f"{SHARED}/echo.py", gpus="none")).up()
    assert printed("ECHO", output) == [[AWKWARD, AWKWARD_ENV]]


def test_volumes_secrets_and_limits_are_what_the_spec_says(box):
    box.machine.write("da$ta/row.txt", "a row")
    script = 'cat /data/row.txt; echo " $TOKEN $(id -u)"; touch /data/x || echo read-only; touch outputs/x /cache/x'
    deploy = {"volumes": ["./da$ta:/data:ro"], "secrets": ["TOKEN"], "command": ["sh", "-ec", script], "user": "12345"}
    deploy |= {"cpus": 1.5, "memory": "1GiB", "grace": "2m"}
    project = rendered(box, {"gpus": [1, 2], "deploy": deploy}, name="deploy/compose.yaml", env={"TOKEN": "s3$cret"})
    output = project.up()
    assert "a row s3$cret 12345" in output
    assert re.search(r"\| read-only$", output, re.MULTILINE)
    container = box.engine.inspect(project("ps", "-aq").stdout.strip())
    assert [container["HostConfig"][key] for key in ("NanoCpus", "Memory", "ShmSize")] == [1.5e9, 1 << 30, 2 << 30]
    assert container["Config"]["StopTimeout"] == 120


def test_compose_reads_a_slices_cdi_name(box):
    """This engine predates CDI, and the simulated Podman host has no slices, so the file is only read."""
    service = rendered(box, {"gpus": [0, "1:0"]}, "--cdi").config()["services"]["train"]
    assert [device["source"] for device in service["devices"]] == ["nvidia.com/gpu=0", "nvidia.com/gpu=1:0"]


@pytest.mark.full
def test_replicas_become_healthy_with_a_variables_folder_and_a_named_volume(box):
    box.machine.write("da$ta/a/health", "")
    volumes = [{"host": "${DATA}/a", "expand": True, "path": "/data"}, {"volume": "kept", "path": "/cache"}]
    deploy = {"kind": "service", "replicas": 2, "health": {"port": 8000, "path": "/health"}, "volumes": volumes}
    deploy |= {"image": CPU_IMAGE, "command": "-m http.server --directory /data", "grace": "1s"}
    env = {"DATA": str(box.dir / "da$ta")}
    project = rendered(box, {"gpus": "none", "deploy": deploy}, env=env)
    project("up", "--no-build", "--wait")
    containers = list(map(box.engine.inspect, project("ps", "-q").stdout.split()))
    assert [container["State"]["Health"]["Status"] for container in containers] == ["healthy"] * 2
    assert "kept" in [mount.get("Name") for mount in containers[0]["Mounts"]]
    assert "DATA" in box.engine.compose("--file", box.dir / "compose.yaml", "config", check=False).stderr


def training(box, output, epochs, **spec):
    command = ["train.py", "--epochs", str(epochs), "--output", f"{SHARED}/{output}"]
    return rendered(box, {"gpus": "none", **spec, "deploy": {"image": CPU_IMAGE, "command": command}})


def weights(folder):
    shutil.unpack_archive(folder / "model.keras", folder.with_suffix(".unpacked"), "zip")
    arrays = []
    with h5py.File(folder.with_suffix(".unpacked") / "model.weights.h5") as file:
        file["layers"].visititems(lambda _, item: arrays.append(item[()]) if isinstance(item, h5py.Dataset) else None)
    return np.concatenate([array.ravel() for array in arrays])


@pytest.mark.full
def test_two_workers_train_over_the_compose_network_and_agree_with_one(box):
    alone = training(box, "one", 2).up()
    together = training(box, "two", 2, workers=2).up()
    assert together.count("multi_worker") >= 2
    assert accuracy(together) == pytest.approx(accuracy(alone), abs=0.003)
    np.testing.assert_allclose(weights(box.dir / "two"), weights(box.dir / "one"), atol=1e-3)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.full)])
def test_stop_in_mid_training_then_up_resumes(box, workers):
    project = training(box, "out", 10_000, workers=workers, checkpoint={"dir": "checkpoints"})

    def log_once_it_has(words):
        project("up", "--no-build", "--detach")
        wait_until(lambda: words in project("logs").stdout, 180)
        project("stop")
        assert 143 in project.statuses()
        assert set(project.statuses()) <= {143, 75}
        log = project("logs")
        project("down")
        return log.stdout + log.stderr

    before, after = log_once_it_has("Epoch 3/"), log_once_it_has("Epoch ")
    assert "resuming" in after
    last, first = max(epochs_in(before)), min(epochs_in(after))
    assert last - 1 <= first <= last + 1


def epochs_in(log):
    return map(int, re.findall(r"Epoch (\d+)/", log))
