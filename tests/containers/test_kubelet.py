"""Rendered manifests on a real kubelet, in a restricted namespace. The driver and the device plugin are simulated."""

import json
import re
from collections import Counter

import pytest

from tests.containers.cluster import A100_UUIDS
from tests.containers.jobs import AWKWARD, AWKWARD_ENV, CPU_IMAGE, ECHO, PROBE, SHARED, printed
from tests.support import wait_until

TRIAL = """
import json, os, sys
print("TRIAL", json.dumps([sys.argv[1:], os.environ.get("NVIDIA_VISIBLE_DEVICES")]))
sys.exit(78 if sys.argv[1:] == ["0.1", "$b"] else 0)
"""
SERVER = "import http.server as s; s.test(s.SimpleHTTPRequestHandler, port=8000, bind='0.0.0.0')"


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


def test_a_pod_gets_its_card_its_limit_and_awkward_text_as_any_user(node, apply, cpu):
    cpu.write("job.py", PROBE + ECHO)
    cpu.ledger = cpu.write("ledger.txt", "")
    cpu.ledger.chmod(0o666)
    env = AWKWARD_ENV | {"FAKEGPU_LEDGER": f"{SHARED}/ledger.txt"}
    spec = {"gpus": {"name": "A100"}, "memory": {"limit": "3GiB"}, "env": env}
    apply(spec, f"{SHARED}/job.py", *AWKWARD, user="12345")
    ended, [log] = node.finished_job()["ended"], node.logs()
    assert (ended, printed("PROBE", log)) == ("Complete", [{"gpus": 1, "granted": 1, "limits": [3072]}]), log
    assert printed("ECHO", log) == [[AWKWARD, AWKWARD_ENV]]
    [used] = {line.split()[2] for line in cpu.ledger.read_text().splitlines()}
    assert used in A100_UUIDS
    assert "tflaunch: warning" not in log


def test_a_sweeps_pods_are_its_trials_and_one_that_fails_ends_no_other(node, apply, cpu, machine):
    spec = {"sweep": {"over": {"lr": ["0.1", "010"], "a": ["a b", "$b"]}, "parallel": 2}}
    cpu.write("trial.py", TRIAL)
    apply(spec, f"{SHARED}/trial.py", "{lr}", "{a}")
    status = node.finished_job()
    assert (status["ended"], status["completedIndexes"], status["failedIndexes"]) == ("Failed", "0,2,3", "1")
    local = machine("mixed4")
    local.write("devices.yaml", json.dumps(spec))
    for number in range(4):
        [(values, card)] = printed("TRIAL", node.kubectl("logs", pod_of(node, number)).stdout)
        here = local.tflaunch("run", "--trial", number, cpu.dir / "trial.py", "{lr}", "{a}")
        assert (values, card in A100_UUIDS) == (printed("TRIAL", here.stdout)[0][0], True)


def test_workers_whose_peer_can_never_start_give_up(node, apply):
    """There are two cards for three workers."""
    spec = {"gpus": 1, "workers": {"count": 3, "timeout": "1s"}}
    apply(spec, "true", k8s={"patch": {"spec": {"backoffLimitPerIndex": 0}}})
    assert node.finished_job()["ended"] == "Failed"
    assert "did not come within 1s" in "".join(node.logs())


def test_a_pod_without_the_driver_names_the_runtime_class_in_its_termination_message(node, apply):
    container = {"name": "train", "resources": None}
    apply(
        {"gpus": 1},
        "true",
        k8s={"patch": {"spec": {"backoffLimit": 0, "template": {"spec": {"containers": [container]}}}}},
    )
    assert node.finished_job()["ended"] == "Failed"
    ended = node.get("pods")[0]["status"]["containerStatuses"][0]["state"]["terminated"]
    assert (ended["exitCode"], "runtimeClassName" in ended["message"]) == (69, True)


@pytest.mark.full
def test_a_service_that_holds_every_card_is_updated_while_a_replica_serves(node, apply, cpu):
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
