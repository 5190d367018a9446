"""Which cluster this process is a worker of: from TF_CONFIG, a manifest's variables, an Indexed Job or Slurm."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from tflaunch.protocol.errors import SpecError
from tflaunch.spec.load import LoadedSpec

DEFAULT_PORT = 2222
SLURM_FIRST_PORT = 20000


class Cluster(Struct, frozen=True):
    """The workers that train together, the chief first. With no peers, TF_CONFIG is the script's own business."""

    peers: tuple[str, ...]
    rank: int
    tf_config: str


class _Task(Struct):
    type: str = "worker"
    index: int = 0


class _TfConfig(Struct):
    cluster: dict[str, list[str]] = {}
    task: _Task = msgspec.field(default_factory=_Task)


def cluster_of(peers: list[str], rank: int) -> Cluster:
    config = _TfConfig({"worker": peers}, _Task("worker", rank))
    return Cluster(tuple(peers), rank, msgspec.json.encode(config).decode())


def find_cluster(loaded: LoadedSpec, environ: Mapping[str, str]) -> Cluster | None:
    spec = loaded.spec
    asked = spec.workers.count > 1 or spec.strategy.kind == "multi_worker"
    if (config := _read_tf_config(environ.get("TF_CONFIG", ""))).cluster:
        cluster = _from_tf_config(config, environ["TF_CONFIG"], must_join=asked and spec.strategy.kind != "none")
    elif environ.get("TFLAUNCH_WORKERS"):
        cluster = _from_list(environ)
    # Indexed Jobs and Slurm steps also run independent tasks, so they form a cluster only when the spec asks for one.
    elif spec.workers.count > 1 and "JOB_COMPLETION_INDEX" in environ:
        cluster = _from_indexed_job(environ, spec.workers.count)
    elif asked and environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        cluster = _from_slurm(environ)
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
        document = msgspec.json.decode(text)
        task = document.get("task", {}) | {"type": config.task.type, "index": config.task.index}
        text = msgspec.json.encode(document | {"cluster": config.cluster, "task": task}).decode()
    roles, task = config.cluster, config.task
    others = sorted(set(roles) - {"chief", "worker", "evaluator"})
    if others and must_join:
        raise SpecError(
            f"TF_CONFIG: found the role {others[0]!r}, and the spec asks for workers that train together; "
            "allowed then: chief or master, worker, evaluator",
            "take that role out, or set `strategy: none` if the script uses this cluster itself",
        )
    if others or task.type == "evaluator":
        return Cluster((), 0, text)
    if not 0 <= task.index < len(roles.get(task.type, [])):
        raise SpecError(f"TF_CONFIG: the cluster has no {task.type} {task.index}")
    if len(chief := roles.get("chief", [])) > 1:
        raise SpecError(f"TF_CONFIG: found {len(chief)} chiefs; allowed: one")
    peers = _checked([*chief, *roles.get("worker", [])], "TF_CONFIG")
    return Cluster(tuple(peers), task.index + (len(chief) if task.type == "worker" else 0), text)


def _from_list(environ: Mapping[str, str]) -> Cluster:
    hosts = [host.strip() for host in environ["TFLAUNCH_WORKERS"].split(",")]
    peers = [host if re.search(r":\d+$", host) else f"{host}:{DEFAULT_PORT}" for host in hosts]
    name = "TFLAUNCH_WORKER_INDEX" if "JOB_COMPLETION_INDEX" not in environ else "JOB_COMPLETION_INDEX"
    return cluster_of(_checked(peers, "TFLAUNCH_WORKERS"), _rank(environ, name, len(peers)))


def _from_indexed_job(environ: Mapping[str, str], count: int) -> Cluster:
    job = environ.get("HOSTNAME", "").rpartition("-")[0]
    if not job:
        raise SpecError("HOSTNAME is not that of an Indexed Job's pod", "list the workers in TFLAUNCH_WORKERS")
    # The usual arrangement: a headless Service with the Job's name, which is also the pods' subdomain.
    peers = [f"{job}-{index}.{job}:{DEFAULT_PORT}" for index in range(count)]
    return cluster_of(_checked(peers, "HOSTNAME"), _rank(environ, "JOB_COMPLETION_INDEX", count))


def _from_slurm(environ: Mapping[str, str]) -> Cluster:
    try:
        nodes = _expand_hosts(environ["SLURM_STEP_NODELIST"])
        if len(nodes) == 1:  # Workers on loopback close their ports to other machines.
            nodes = ["127.0.0.1"]
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ["SLURM_STEP_TASKS_PER_NODE"])
        tasks = [int(count) for count, times in runs for _ in range(int(times or 1))]
        # Ports follow the job's number, so that two jobs on one node rarely want the same.
        first = SLURM_FIRST_PORT + int(environ.get("SLURM_JOB_ID", "0")) % 750 * 16
        peers = [f"{node}:{first + task}" for node, count in zip(nodes, tasks, strict=True) for task in range(count)]
    except (KeyError, ValueError) as error:
        raise SpecError(f"Slurm's step variables are incomplete: {error}", "start the job with srun") from None
    return cluster_of(_checked(peers, "SLURM_STEP_NODELIST"), _rank(environ, "SLURM_PROCID", len(peers)))


def _expand_hosts(hosts: str) -> list[str]:
    """Slurm's `gpu[01-03,7],login` as single names."""
    names = []
    for group in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hosts):
        parts = re.split(r"\[([^\]]*)\]", group)
        choices = [_expand_ranges(part) if place % 2 else [part] for place, part in enumerate(parts)]
        names += ["".join(combination) for combination in itertools.product(*choices)]
    return names


def _expand_ranges(ranges: str) -> list[str]:
    bounds = [span.split("-") for span in ranges.split(",")]
    return [str(number).zfill(len(ends[0])) for ends in bounds for number in range(int(ends[0]), int(ends[-1]) + 1)]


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
