"""`--on k8s` on a real kubelet and registry, as a namespace's editor. The driver and its plugin are simulated."""

import json
import os
import re
import signal

import pytest

from tests.containers import places
from tests.containers.cluster import A100_UUIDS
from tests.containers.conftest import CONTROL_PLANE, need, running
from tests.containers.guides import Guide
from tests.containers.jobs import AWKWARD, AWKWARD_ENV, ECHO, awkward_spec, printed
from tests.containers.kubelet import RealCluster
from tests.containers.places import REGISTRY, listed, read_until, send_to, steps_in
from tests.support import wait_until

pytestmark = pytest.mark.cgroup_v1

IMAGE = f"{REGISTRY}/team/train"
SPEC = {"gpus": "none", "deploy": {"image": IMAGE, "cpus": 0.5}}
ODD_NAME = "two words\nand a line.txt"
LOOK = f"""
import json, os, pathlib
print("FILES", json.dumps(sorted(map(str, pathlib.Path().glob("*")))))
print("GIVEN", json.dumps(os.environ.get("NVIDIA_VISIBLE_DEVICES")))
pathlib.Path("outputs", {ODD_NAME!r}).write_text(pathlib.Path({ODD_NAME!r}).read_text() + "EDITION")
"""


@pytest.fixture(scope="module")
def real_node(engine, tmp_path_factory):
    need(*CONTROL_PLANE, "kubelet", "containerd", "coredns", "cnitool", "tini", "docker-registry")
    yield from running(RealCluster(tmp_path_factory.mktemp("node"), engine))


@pytest.fixture
def node(real_node, engine, tmp_path_factory):
    store = tmp_path_factory.getbasetemp() / "registry"
    store.mkdir(exist_ok=True)
    real_node.enter_new_namespace()
    with places.registry(store, places.network_of(engine.daemon), real_node.network):
        yield real_node
    real_node.empty_namespace()


@pytest.fixture
def bare(node, engine, cpu):
    """The user's machine, with a project. The cluster has no volumes."""
    node.log_in(cpu)
    cpu.env |= {key: engine.environ[key] for key in ("DOCKER_HOST", "DOCKER_CONFIG")}
    return places.make_project(cpu, SPEC)


@pytest.fixture
def user(node, bare):
    for number in range(4):
        node.offer_volume(bare.root / f"volume-{number}")
    return bare


def run(user, *arguments, **options):
    return user.tflaunch("run", "--on", "k8s", *arguments, **options)


def names(node, kind):
    return [each["metadata"]["name"] for each in node.get(kind)]


def test_one_command_runs_the_folder_and_again_after_each_edit(node, user):
    user.write("requirements.txt", f"only-{os.urandom(4).hex()}")
    user.write(".dockerignore", "*.secret\noutputs\n")
    for name in (ODD_NAME, ".env", "a.secret", "old.py", "outputs/mine.txt"):
        user.write(name, "mine ")
    user.write("look.py", LOOK)
    first = run(user, "--gpus", "count=1", "--report", "record", "look.py")
    assert first.returncode == 0, first.stderr
    assert "building" in first.stderr
    assert printed("GIVEN", first.stdout)[0] in A100_UUIDS
    [files] = printed("FILES", first.stdout)
    assert {ODD_NAME, "old.py"} <= set(files)
    assert not {".env", "a.secret"} & set(files)
    assert (user.dir / "outputs" / ODD_NAME).read_text() == "mine EDITION"
    assert json.loads((user.dir / "record/run.json").read_text())["image"]["name"].startswith(f"{IMAGE}:gpu-")

    (user.dir / "old.py").unlink()
    user.write("look.py", LOOK.replace("EDITION", "edited"))
    second = run(user, "--gpus", "count=1", "--report", "record", "look.py")
    assert not re.search("building|pushing", second.stderr)
    assert "old.py" not in printed("FILES", second.stdout)[0]
    assert {path.name: path.read_text() for path in (user.dir / "outputs").iterdir()} == {
        "mine.txt": "mine ",
        ODD_NAME: "mine edited",
    }
    wait_until(lambda: not node.get("pvc,pods,secrets"), pause=0.5)
    [name] = listed(user, "k8s")
    assert user.tflaunch("logs", "--on", "k8s", name).stdout == second.stdout
    assert "have left the cluster" in user.tflaunch("pull", "--on", "k8s", name, "elsewhere").stderr


@pytest.mark.full
def test_ctrl_c_saves_and_the_same_command_goes_on(user):
    places.check_ctrl_c_saves_and_the_same_command_goes_on(user, "k8s")


@pytest.mark.full
def test_a_detached_job_has_its_name_to_itself_and_saves_when_stopped(user):
    places.check_a_detached_job_has_its_name_to_itself_and_saves_when_stopped(user, "k8s")


def test_a_sweep_ends_as_at_home(user):
    places.check_a_sweep_ends_as_at_home(user, "k8s")


@pytest.mark.full
def test_the_log_goes_on_through_an_eviction_and_a_restart_of_the_api_server(node, user):
    client = user.start("run", "--on", "k8s", "count.py", "200")
    output = read_until(client.stdout, "step 3")
    user.write("count.py", "print('an edit that must not reach the job')")
    node.evict(*names(node, "pods"))
    output += read_until(client.stdout, "step 60")
    node.kill_api_server()
    said = read_until(client.stderr, "no answer from the cluster")
    node.start_api_server()
    output += client.stdout.read()
    said += client.stderr.read()
    assert client.wait() == 0, said
    assert steps_in(output) == list(range(200))
    assert said.count("evicted") == 1
    assert (user.dir / "count.py").read_text().startswith("print('an edit")


def test_a_failure_is_not_retried_and_its_files_outlast_a_killed_client(node, user):
    user.write("fail.py", "import time\nprint('begun')\ntime.sleep(2)\nopen('half.txt', 'w').write('half')\nexit(7)")
    client = user.start("run", "--on", "k8s", "--name", "doomed", "fail.py")
    read_until(client.stdout, "begun")
    send_to(client, signal.SIGKILL)
    assert node.finished_job()["failed"] == 1
    row = listed(user, "k8s")["doomed"]
    assert row["status"] == 7
    assert "await `tflaunch pull`" in row["reason"]
    assert user.tflaunch("pull", "--on", "k8s", "doomed", "there").returncode == 0
    assert os.listdir(user.dir / "there") == ["half.txt"]
    assert names(node, "pvc") == ["doomed-outputs"]


@pytest.mark.full
def test_a_claim_that_still_has_a_checkpoint_stays_after_a_success(node, user):
    assert run(user, "--name", "other", "--", "sh", "-c", "mkdir .ck; touch .ck/fit-0.ckpt").returncode == 0
    assert run(user, "--name", "other", "--", "rm", ".ck/fit-0.ckpt").returncode == 0
    wait_until(lambda: not node.get("pvc"), pause=0.5)
    assert (user.dir / ".ck/fit-0.ckpt").exists()


@pytest.mark.full
def test_a_rerun_goes_on_from_a_file_that_the_last_run_changed(node, user):
    user.write("history.txt", "")
    command = ("--name", "twice", "--", "sh", "-c", "echo line >> history.txt; exit 3")
    run(user, "--detach", *command)
    node.finished_job()
    assert run(user, *command).returncode == 3
    assert (user.dir / "history.txt").read_text() == "line\n" * 2


def test_large_code_goes_through_the_claim_and_a_full_claim_is_named(node, bare):
    node.offer_volume(bare.root / "volume", size="8m")
    (bare.dir / "weights.bin").write_bytes(os.urandom(2 << 20))
    bare.write("fill.py", "open('copies.bin', 'wb').write(open('weights.bin', 'rb').read() * 10)")
    done = run(bare, "fill.py")
    assert done.returncode == 1, done.stderr
    assert "No space left" in done.stdout
    assert re.search(r"is full.*\n  fix: raise deploy.k8s.storage", done.stderr)
    assert (bare.dir / "copies.bin").read_bytes()[: 2 << 20] == (bare.dir / "weights.bin").read_bytes()


@pytest.mark.full
def test_a_waiting_job_says_why_and_again_when_that_changes(node, bare):
    client = bare.start("run", "--on", "k8s", "--gpus", "count=1", "--name", "patient", "--", "true")
    assert "deploy.k8s.storage_class" in read_until(client.stderr, "has no volume yet") + client.stderr.readline()
    hog = node.get("jobs")[0]["spec"]["template"]["spec"]
    container = hog["containers"][0] | {"command": ["sleep", "600"], "args": None, "volumeMounts": None}
    container["resources"] = {"limits": {"nvidia.com/gpu": 2}}
    hog |= {"containers": [container], "initContainers": None, "volumes": None}
    node.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "hog"}, "spec": hog})
    node.kubectl("wait", "--for=condition=PodScheduled", "pod/hog")
    node.offer_volume(bare.root / "volume")
    read_until(client.stderr, "waiting: all GPUs that fit `gpus: {count: 1}` are in use")
    node.kubectl("delete", "pod", "hog", "--grace-period=1")
    assert client.wait(120) == 0


@pytest.mark.full
def test_what_can_never_start_ends_with_69_and_leaves_nothing(node, user):
    """They wait side by side, since each gives an autoscaler half a minute."""
    quota = {"hard": {"requests.nvidia.com/gpu": 3}}
    node.create({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "team"}, "spec": quota})
    assert run(user, "--gpus", "count=1", "--", "true").returncode == 0
    node.kubectl("create", "clusterrole", node.namespace, "--verb=list", "--resource=nodes")
    node.kubectl("create", "clusterrolebinding", node.namespace, f"--clusterrole={node.namespace}", "--user=editor")
    cases = {
        "gpus={count: 1, name: H100}": "the cluster has NVIDIA-A100-SXM4-80GB (up to 2 on a node)",
        "gpus=4": "the job needs 4 of requests.nvidia.com/gpu, and the quota team allows 3",
        "deploy.memory=9000GiB": "no node has enough RAM (deploy.memory)",
    }
    clients = {
        words: user.start("run", "--on", "k8s", "-d", "--name", f"n{number}", "--set", setting, "--", "true")
        for number, (setting, words) in enumerate(cases.items())
    }
    for words, client in clients.items():
        said = client.stderr.read()
        assert client.wait() == 69, said
        assert words in said.partition("error:")[2]
    node.kubectl("delete", "clusterrolebinding", node.namespace)
    wait_until(lambda: not node.get("pvc,pods,secrets"), pause=0.5)
    assert len(node.get("jobs")) == 1


@pytest.mark.full
def test_workers_are_prefixed_and_text_stays_text(user):
    user.write("echo.py", ECHO)
    user.write("devices.yaml", awkward_spec("echo.py", gpus="none", workers="2"))
    done = run(user, "--set", f"deploy.image={IMAGE}")
    assert done.returncode == 0, done.stderr
    assert sorted(re.findall(r"(?m)^\[worker (\d)\] ECHO", done.stdout)) == ["0", "1"]
    assert printed("ECHO", done.stdout) == [[AWKWARD, AWKWARD_ENV]] * 2


@pytest.mark.full
def test_running_out_of_memory_is_explained(user):
    done = run(user, "--set", "deploy.memory=300MiB", "--", "python3", "-c", "b'x' * 2**32")
    assert done.returncode == 137
    assert "(OOMKilled), because it used more than 300Mi of RAM\n  fix: raise deploy.memory" in done.stderr


@pytest.mark.full
def test_an_image_that_cannot_be_pulled_is_explained_and_does_not_hold_up_the_next_run(user):
    done = run(user, "-d", "--set", f"deploy.image={IMAGE}@sha256:{'0' * 64}", "--", "true")
    assert "waiting: the node cannot pull" in done.stderr
    assert user.tflaunch("stop", "--on", "k8s", done.stdout.strip()).returncode == 0
    assert run(user, "--", "true").returncode == 0


@pytest.mark.full
def test_a_claim_of_the_users_keeps_its_files_and_only_the_jobs_are_copied(node, bare):
    (volume := bare.root / "volume").mkdir()
    (volume / "earlier.txt").touch()
    node.claim_folder("results", volume)
    volumes = "deploy.volumes=[{claim: results, path: /app/outputs}]"
    done = run(bare, "--set", volumes, "--", "touch", "outputs/model", "beside")
    assert done.returncode == 0, done.stderr
    assert os.listdir(bare.dir / "outputs") == ["model"]
    assert (bare.dir / "beside").exists()
    assert sorted(os.listdir(volume)) == ["earlier.txt", "model"]
    assert names(node, "pvc") == ["results"]


@pytest.mark.full
def test_the_guides_commands_work(user):
    guide = Guide("kubernetes.md")
    user.write("train.py", "import sys; print('JOB', sys.argv[1:])")
    user.write("devices.yaml", guide.files["Run a job"]["devices.yaml"].replace("registry.example.com", REGISTRY))
    for heading in ("Run a job", "Leave it running", "Workers and sweeps"):
        done = user.run("bash", "-ec", guide.commands[heading])
        assert done.returncode == 0, done.stderr
        assert "JOB" in done.stdout
    assert "2 succeeded" in done.stderr


# Each step is printed by the pod that ran it. The second epoch of the first pod is slow.
TRAIN = """
import json, os, time, keras, numpy as np
is_first = not os.path.exists("begun")
open("begun", "w")
class Steps(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch
    def on_train_batch_end(self, batch, logs=None):
        print("step", self.epoch * 50 + batch)
        time.sleep(float(os.environ.get("PAUSE", 0)) * is_first * self.epoch)
keras.utils.set_random_seed(1)
x = np.random.normal(size=(400, 3)).astype("float32")
model = keras.Sequential([keras.Input([3]), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.01), "mse")
model.fit(x, x[:, :1] * 2, batch_size=8, epochs=3, shuffle=False, verbose=0, callbacks=[Steps()])
model.save("model.keras")
print("WEIGHTS", json.dumps([float(number) for weight in model.get_weights() for number in weight.flat]))
"""


@pytest.fixture
def built(engine, cpu):
    """A folder that `init` has not seen, whose image is built first, while the engine has a network."""
    cpu.write("train.py", TRAIN)
    spec = {"gpus": "none", "checkpoint": {"dir": "ck"}, "env": {"PAUSE": 1}, "deploy": {"image": IMAGE}}
    cpu.write("devices.yaml", json.dumps(spec))
    places.build_with_the_machines_network(cpu)
    cpu.env |= {key: engine.environ[key] for key in ("DOCKER_HOST", "DOCKER_CONFIG")}
    with engine.restarted(online=True):
        done = cpu.run("python", "-c", places.BUILD, timeout=1500)
    assert done.returncode == 0, done.stderr[-4000:]
    return cpu


@pytest.mark.full
def test_an_unedited_script_is_evicted_in_mid_epoch_and_loses_no_step(built, node, machine):
    home = machine(None)
    [uninterrupted] = printed("WEIGHTS", home.run("python", home.write("train.py", TRAIN)).stdout)
    node.log_in(built)
    node.offer_volume(built.root / "volume")
    client = built.start("run", "--on", "k8s", "train.py", stderr=(built.root / "said").open("w"))
    output = read_until(client.stdout, "step 52")
    node.evict(*names(node, "pods"))
    output += client.stdout.read()
    assert client.wait() == 0, output + (built.root / "said").read_text()
    assert steps_in(output) == list(range(150))
    assert printed("WEIGHTS", output) == [pytest.approx(uninterrupted, abs=1e-5)]
    assert sorted(os.listdir(built.dir)) == ["begun", "ck", "devices.yaml", "model.keras", "train.py"]
    assert not os.listdir(built.dir / "ck")
