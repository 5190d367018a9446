"""Which cluster this process is a worker of: from TF_CONFIG, a manifest's variables, an Indexed Job or Slurm."""

from __future__ import annotations

import re
from collections.abc import Mapping

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tflaunch.plan import slurm
from tflaunch.protocol.errors import SpecError
from tflaunch.spec.load import LoadedSpec
from tflaunch.spec.model import Spec

DEFAULT_PORT = 2222


class Cluster(Struct, frozen=True, omit_defaults=True):
    """The workers that train together, the chief first. With no peers, TF_CONFIG is the script's own business."""

    peers: tuple[str, ...]
    rank: int
    tf_config: str
    # Two steps may come by the same ports, and this keeps their workers apart.
    slurm_step: str = ""


class _Task(Struct):
    type: str = "worker"
    index: int = 0


class _TfConfig(Struct):
    cluster: dict[str, list[str]] = {}
    task: _Task = msgspec.field(default_factory=_Task)


def cluster_of(peers: list[str], rank: int) -> Cluster:
    config = _TfConfig({"worker": peers}, _Task("worker", rank))
    return Cluster(tuple(peers), rank, msgspec.json.encode(config).decode())


def asks_for_cluster(spec: Spec) -> bool:
    return spec.workers.count > 1 or spec.strategy.kind == "multi_worker"


def find_cluster(loaded: LoadedSpec, environ: Mapping[str, str]) -> Cluster | None:
    spec = loaded.spec
    asked = asks_for_cluster(spec)
    if (config := _read_tf_config(environ.get("TF_CONFIG", ""))).cluster:
        cluster = _from_tf_config(config, environ["TF_CONFIG"], must_join=asked and spec.strategy.kind != "none")
    elif environ.get("TFLAUNCH_WORKERS"):
        cluster = _from_list(environ)
    # Indexed Jobs and Slurm steps also run independent tasks, so they form a cluster only when the spec asks for one.
    elif spec.workers.count > 1 and "JOB_COMPLETION_INDEX" in environ:
        cluster = _from_indexed_job(environ, spec.workers.count)
    elif asked and slurm.has_several_tasks(environ):
        cluster = _from_slurm(slurm.read_step(environ))
    else:
        return None
    if cluster.peers and spec.workers.count not in (1, len(cluster.peers)):
        raise SpecError(
            f"{loaded.where('workers.count')}: found {spec.workers.count}, but the cluster has {len(cluster.peers)}"
        )
    return cluster


def _read_tf_config(text: str) -> _TfConfig:
    """Without the roles that have no task, such as the `"ps": []` that some schedulers write."""
    try:
        config = msgspec.json.decode(text.strip() or "{}", type=_TfConfig, strict=False)
    except ValueError as error:
        example = cluster_of(["host0:2222", "host1:2222"], 0).tf_config
        raise SpecError(f"TF_CONFIG: {error}", f"write it like {example}") from None
    return _TfConfig({role: tasks for role, tasks in config.cluster.items() if tasks}, config.task)


def _from_tf_config(config: _TfConfig, text: str, must_join: bool) -> Cluster:
    if must_join and "master" in config.cluster and "chief" not in config.cluster:
        # The chief's older name, which TensorFlow's strategies refuse.
        config.cluster["chief"] = config.cluster.pop("master")
        config.task.type = "chief" if config.task.type == "master" else config.task.type
    roles, task = config.cluster, config.task
    others = sorted(set(roles) - {"chief", "worker", "evaluator"})
    if others and must_join:
        raise SpecError(
            f"TF_CONFIG: found the role {others[0]!r}; allowed with `workers` or `strategy: multi_worker`: chief or "
            "master, worker, evaluator",
            "remove that role, or set `strategy: none` if the script uses this cluster itself",
        )
    if others or task.type == "evaluator":
        return Cluster((), 0, text)
    if not 0 <= task.index < len(roles.get(task.type, [])):
        raise SpecError(f"TF_CONFIG: the cluster has no {task.type} {task.index}")
    if len(chief := roles.get("chief", [])) > 1:
        raise SpecError(f"TF_CONFIG: found {len(chief)} chiefs; allowed: one")
    peers = _checked([*chief, *roles.get("worker", [])], "TF_CONFIG")
    # A role was renamed, or was empty, which crashes TensorFlow's strategies.
    if (document := msgspec.json.decode(text))["cluster"] != roles:
        own = document.get("task", {}) | {"type": task.type, "index": task.index}
        text = msgspec.json.encode(document | {"cluster": roles, "task": own}).decode()
    return Cluster(tuple(peers), task.index + (len(chief) if task.type == "worker" else 0), text)


def _from_list(environ: Mapping[str, str]) -> Cluster:
    hosts = [host.strip() for host in environ["TFLAUNCH_WORKERS"].split(",")]
    peers = [host if re.search(r":\d+$", host) else f"{host}:{DEFAULT_PORT}" for host in hosts]
    name = "TFLAUNCH_WORKER_INDEX" if "JOB_COMPLETION_INDEX" not in environ else "JOB_COMPLETION_INDEX"
    return cluster_of(_checked(peers, "TFLAUNCH_WORKERS"), _rank(environ, name, len(peers)))


def _from_indexed_job(environ: Mapping[str, str], count: int) -> Cluster:
    job = environ.get("HOSTNAME", "").rpartition("-")[0]
    if not job:
        raise SpecError(
            "HOSTNAME does not look like the name of an Indexed Job's pod", "list the workers in TFLAUNCH_WORKERS"
        )
    # The usual arrangement: a headless Service with the Job's name, which is also the pods' subdomain.
    peers = [f"{job}-{index}.{job}:{DEFAULT_PORT}" for index in range(count)]
    return cluster_of(_checked(peers, "HOSTNAME"), _rank(environ, "JOB_COMPLETION_INDEX", count))


def _from_slurm(step: slurm.Step) -> Cluster:
    return replace(cluster_of(_checked(step.addresses, "SLURM_STEP_NODELIST"), step.rank), slurm_step=step.name)


def _checked(peers: list[str], source: str) -> list[str]:
    for peer in peers:
        match = re.fullmatch(r"\S+:([0-9]{1,5})", peer)
        if not match or not peer.isprintable() or not 0 < int(match[1]) < 65536 or peers.count(peer) > 1:
            raise SpecError(f"{source}: found the worker {peer!r}; allowed: host:port, each once")
    return peers


def _rank(environ: Mapping[str, str], name: str, count: int) -> int:
    text = environ.get(name, "")
    if not text.isdecimal() or int(text) >= count:
        raise SpecError(f"{name}: found {text!r}; allowed: this worker's number, from 0 to {count - 1}")
    return int(text)
