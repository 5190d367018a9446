"""Rendered manifests on a real kubelet, in a restricted namespace. The driver and the device plugin are simulated."""

import json
import re
from collections import Counter

import pytest

from tests.containers.cluster import A100_UUIDS
from tests.containers.conftest import CONTROL_PLANE, need, running
from tests.containers.guides import GUIDE_IMAGE, Guide
from tests.containers.jobs import AWKWARD, AWKWARD_ENV, CPU_IMAGE, ECHO, PROBE, SHARED, printed
from tests.containers.kubelet import RealCluster
from tests.containers.stand_ins import derive
from tests.support import wait_until

pytestmark = pytest.mark.cgroup_v1

# Each step is written down by the worker that ran it. While the file `hold` is there, the second epoch is slow.
TRAIN = """
import json, os, pathlib, time, keras, numpy as np
here = pathlib.Path(__file__).parent
class Steps(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch
    def on_train_batch_end(self, batch, logs=None):
        with open(here / f"steps-{os.environ.get('JOB_COMPLETION_INDEX')}", "a") as steps:
            print(self.epoch, batch, file=steps)
        if self.epoch == 1 and batch >= 3 and (here / "hold").exists():
            time.sleep(1)
keras.utils.set_random_seed(1)
x = np.random.normal(size=(800, 3)).astype("float32")
model = keras.Sequential([keras.Input([3]), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.01), "mse")
model.fit(x, x[:, :1] * 2, batch_size=8, epochs=3, shuffle=False, verbose=0, callbacks=[Steps()])
print("WEIGHTS", json.dumps([float(number) for weight in model.get_weights() for number in weight.flat]))
"""
TRIAL = """
import json, os, sys
print("TRIAL", json.dumps([sys.argv[1:], os.environ.get("NVIDIA_VISIBLE_DEVICES")]))
sys.exit(78 if sys.argv[1:] == ["0.1", "$b"] else 0)
"""
SERVER = "import http.server as s; s.test(s.SimpleHTTPRequestHandler, port=8000, bind='0.0.0.0')"
# The project of the guide's reader. The simulated GPUs compute nothing, so it only says what it was given.
PROJECT = {
    "train.py": """
import json, os, sys
print("JOB", json.dumps([sys.argv[1:], os.environ["NVIDIA_VISIBLE_DEVICES"]]))
with open("outputs/model.txt", "w") as model:
    model.write("trained")
with open("history.csv", "w") as history:
    history.write("beside the code")
""",
    "serve.py": """
import http.server as s
s.SimpleHTTPRequestHandler.translate_path = lambda self, path: {"/health": "outputs/model.txt"}[path]
s.test(s.SimpleHTTPRequestHandler, port=8000, bind="0.0.0.0")
""",
    "devices.yaml": Guide("kubernetes.md").files["Manage the Job yourself"]["devices.yaml"],
}


@pytest.fixture(scope="module")
def real_node(engine, tmp_path_factory):
    need(*CONTROL_PLANE, "kubelet", "containerd", "coredns", "cnitool", "tini")
    files = {f"/app/{name}": text for name, text in PROJECT.items()}
    engine.docker(
        "tag", derive(engine, CPU_IMAGE, tmp_path_factory.mktemp("images") / "guide", files=files), GUIDE_IMAGE
    )
    yield from running(RealCluster(tmp_path_factory.mktemp("node"), engine, CPU_IMAGE, GUIDE_IMAGE))


@pytest.fixture
def node(real_node):
    real_node.enter_new_namespace()
    yield real_node
    real_node.empty_namespace()


@pytest.fixture
def apply(node, cpu):
    """Renders and applies a spec. The machine's folder is /shared in the pods."""
    node.claim_folder("shared", cpu.dir)

    def apply(spec, *command, **deploy):
        deploy = {"image": CPU_IMAGE, "volumes": [{"claim": "shared", "path": SHARED}], **deploy}
        cpu.write(
            "devices.yaml", json.dumps(spec | {"deploy": deploy}, ensure_ascii=False).replace("\u2028\x85", r"\L\N")
        )
        done = cpu.tflaunch("render", "k8s", "--", *command)
        assert done.returncode == 0, done.stderr
        node.apply("-f", "-", input=done.stdout)

    return apply


def pod_of(node, index):
    [name] = [pod["metadata"]["name"] for pod in node.get("pods") if pod["spec"]["hostname"] == f"train-{index}"]
    return name


@pytest.mark.full
@pytest.mark.parametrize("evicted", [1, 0])
def test_a_worker_is_evicted_in_mid_epoch_and_no_step_and_no_retry_is_lost(node, apply, cpu, evicted):
    [uninterrupted] = printed("WEIGHTS", cpu.run("python", cpu.write("train.py", TRAIN)).stdout)
    hold, steps = cpu.write("hold", ""), [cpu.dir / f"steps-{index}" for index in range(2)]
    no_retries = {"patch": {"spec": {"backoffLimitPerIndex": 0}}}
    spec = {"gpus": "none", "workers": 2, "checkpoint": {"dir": f"{SHARED}/checkpoints"}}
    apply(spec, f"{SHARED}/train.py", k8s=no_retries)
    wait_until(lambda: steps[1].exists() and "1 3\n" in steps[1].read_text(), 240)
    node.evict(pod_of(node, evicted))
    wait_until(lambda: any(pod["status"]["phase"] == "Failed" for pod in node.get("pods")), 120, pause=0.5)
    assert "1 99\n" not in steps[1].read_text()
    hold.unlink()

    status, logs = node.finished_job(), node.logs()
    assert status["ended"] == "Complete", logs
    assert status.get("failed", 0) == 0, logs
    every_step = [f"{epoch} {batch}" for epoch in range(3) for batch in range(100)]
    assert [file.read_text().splitlines() for file in steps] == [every_step] * 2
    assert printed("WEIGHTS", "".join(logs)) == [pytest.approx(uninterrupted, abs=1e-4)] * 2
    assert "tflaunch: warning" not in "".join(logs)


@pytest.mark.full
def test_the_guides_rendered_job_and_service_work(node, cpu):
    guide = Guide("kubernetes.md")
    cpu.write("train.py", PROJECT["train.py"])
    (cpu.root / "volume").mkdir()
    node.offer_folder("results", cpu.root / "volume")
    node.log_in(cpu)
    guide.follow("Manage the Job yourself", cpu)
    assert node.finished_job()["ended"] == "Complete"
    [(_, gpu)] = printed("JOB", *node.logs())
    assert gpu in A100_UUIDS
    assert (cpu.root / "volume/model.txt").read_text() == "trained"
    guide.follow("Serve a model", cpu)
    assert node.get("deployments")[0]["status"]["readyReplicas"] == 2


@pytest.mark.full
def test_the_job_of_init_keeps_its_results(node, cpu):
    cpu.write("train.py", PROJECT["train.py"])
    cpu.write("devices.yaml", f"{{gpus: 1, deploy: {{image: '{GUIDE_IMAGE}', command: [train.py]}}}}")
    node.offer_volume(cpu.root / "volume")
    assert cpu.tflaunch("init").returncode == 0
    node.apply("--kustomize", cpu.dir / "k8s")
    assert node.finished_job()["ended"] == "Complete"
    assert node.get("pods")[0]["status"]["qosClass"] == "Burstable"
    assert (cpu.root / "volume/model.txt").read_text() == "trained"
    [copy] = (cpu.root / "volume").glob("*/*")
    assert copy.name == "history.csv"
    assert copy.read_text() == "beside the code"


def test_a_pod_gets_its_gpu_its_limit_and_awkward_text_as_any_user(node, apply, cpu):
    cpu.write("job.py", PROBE + ECHO)
    cpu.ledger = cpu.write("ledger.txt", "")
    cpu.ledger.chmod(0o666)
    env = AWKWARD_ENV | {"FAKEGPU_LEDGER": f"{SHARED}/ledger.txt"}
    spec = {"gpus": {"name": "A100"}, "memory": {"limit": "3GiB"}, "env": env}
    apply(spec, f"{SHARED}/job.py", *AWKWARD, user="12345")
    ended, [log] = node.finished_job()["ended"], node.logs()
    assert ended == "Complete", log
    assert printed("PROBE", log) == [{"gpus": 1, "granted": 1, "limits": [3072]}], log
    assert printed("ECHO", log) == [[AWKWARD, AWKWARD_ENV]]
    [used] = {line.split()[2] for line in cpu.ledger.read_text().splitlines()}
    assert used in A100_UUIDS
    assert "tflaunch: warning" not in log


@pytest.mark.full
def test_a_sweeps_pods_are_its_trials_and_one_that_fails_ends_no_other(node, apply, cpu, machine):
    spec = {"sweep": {"over": {"lr": ["0.1", "010"], "a": ["a b", "$b"]}, "parallel": 2}}
    cpu.write("trial.py", TRIAL)
    apply(spec, f"{SHARED}/trial.py", "{lr}", "{a}")
    status = node.finished_job()
    assert status["ended"] == "Failed"
    assert status["completedIndexes"] == "0,2,3"
    assert status["failedIndexes"] == "1"
    local = machine("mixed4")
    local.write("devices.yaml", json.dumps(spec))
    for number in range(4):
        [(values, gpu)] = printed("TRIAL", node.kubectl("logs", pod_of(node, number)).stdout)
        here = local.tflaunch("run", "--trial", number, cpu.dir / "trial.py", "{lr}", "{a}")
        assert values == printed("TRIAL", here.stdout)[0][0]
        assert gpu in A100_UUIDS


@pytest.mark.full
def test_workers_whose_peer_can_never_start_give_up(node, apply):
    """There are two GPUs for three workers."""
    spec = {"gpus": 1, "workers": {"count": 3, "timeout": "1s"}}
    apply(spec, "true", k8s={"patch": {"spec": {"backoffLimitPerIndex": 0}}})
    assert node.finished_job()["ended"] == "Failed"
    assert "did not connect within 1s" in "".join(node.logs())


@pytest.mark.full
def test_a_pod_without_the_driver_names_the_runtime_class_in_its_termination_message(node, apply):
    container = {"name": "train", "resources": None}
    apply(
        {"gpus": 1},
        "true",
        k8s={"patch": {"spec": {"backoffLimit": 0, "template": {"spec": {"containers": [container]}}}}},
    )
    assert node.finished_job()["ended"] == "Failed"
    ended = node.get("pods")[0]["status"]["containerStatuses"][0]["state"]["terminated"]
    assert ended["exitCode"] == 69
    assert "runtimeClassName" in ended["message"]


@pytest.mark.full
def test_a_service_that_holds_every_gpu_is_updated_while_a_replica_serves(node, apply, cpu):
    def deploy(version):
        spec, health = {"gpus": 1, "env": {"VERSION": version}}, {"path": f"/{version}"}
        command = ("sh", "-c", f'cd {SHARED} && exec python -c "{SERVER}"')
        apply(spec, *command, kind="service", replicas=2, ports=[8000], health=health)

    def pods():
        """How many of each version are serving, and how many are running but not ready."""
        counts = Counter()
        for pod in node.get("pods"):
            if pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]:
                version = re.search(r"VERSION: (\w+)", pod["spec"]["containers"][0]["env"][0]["value"])[1]
                counts[version, pod["status"]["containerStatuses"][0]["ready"]] += 1
        return counts

    cpu.write("old", "")
    deploy("old")
    wait_until(lambda: pods() == {("old", True): 2}, pause=0.5)
    deploy("new")
    # The new version's page is not there yet.
    wait_until(lambda: "404" in "".join(node.logs()), pause=0.5)
    assert pods() == {("old", True): 1, ("new", False): 1}
    cpu.write("new", "")
    wait_until(lambda: pods() == {("new", True): 2}, pause=0.5)
