"""What Slurm's variables say: the tasks of this step, where each one runs, and the GPUs that the job was given."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from tflaunch.protocol.errors import SpecError

# Each step has a block of ports, below the range that Linux gives to outgoing connections.
FIRST_PORT, BLOCKS, BLOCK_SIZE = 20000, 750, 16
# Has no factor in common with BLOCKS, so a job's steps get different blocks, far from those of the next jobs.
BLOCKS_BETWEEN_STEPS = 277
GPU_LISTS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
NOT_ALLOCATED = "not allocated to this Slurm job"
NO_GPU = "Slurm gave this job no GPU, and this node's GPUs may belong to other jobs"
ASK_FOR_GPUS = (
    "ask Slurm for GPUs, as in `--gres=gpu:1`; on a cluster whose Slurm does not manage them, set TFLAUNCH_GRANTED=all"
)


class Step(Struct, frozen=True):
    """A step of several tasks. This process is task `local_rank` on the node `nodes[node]`."""

    name: str
    nodes: list[str]
    tasks_per_node: list[int]
    node: int
    local_rank: int
    first_port: int
    # The GPUs of all of this node's tasks together.
    node_gpus: int | None
    # From --gpus-per-task, or 0.
    task_gpus: int

    @property
    def local_tasks(self) -> int:
        return self.tasks_per_node[self.node]

    @property
    def rank(self) -> int:
        """Counted node by node, unlike SLURM_PROCID: no task is told how Slurm has dealt out the others' numbers."""
        return sum(self.tasks_per_node[: self.node]) + self.local_rank

    @property
    def addresses(self) -> list[str]:
        # Workers on loopback close their ports to other machines.
        hosts = self.nodes if self.nodes[1:] else ["127.0.0.1"]
        return [
            f"{host}:{self.first_port + task}"
            for host, count in zip(hosts, self.tasks_per_node, strict=True)
            for task in range(count)
        ]


def has_several_tasks(environ: Mapping[str, str]) -> bool:
    return environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"


def step_that_divides_gpus(environ: Mapping[str, str]) -> Step | None:
    """Its tasks need not be workers of one cluster."""
    return read_step(environ) if has_several_tasks(environ) and "SLURM_STEP_NODELIST" in environ else None


def read_step(environ: Mapping[str, str]) -> Step:
    try:
        nodes = _expand_hosts(environ["SLURM_STEP_NODELIST"])
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ["SLURM_STEP_TASKS_PER_NODE"])
        tasks = [int(count) for count, times in runs for _ in range(int(times or 1))]
        if len(tasks) != len(nodes):
            raise ValueError(f"{len(nodes)} nodes, and task counts for {len(tasks)}")
        job, step = (int(environ.get(name, "0")) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        first_port = FIRST_PORT + (job + step * BLOCKS_BETWEEN_STEPS) % BLOCKS * BLOCK_SIZE
        node_gpus = int(environ.get("SLURM_GPUS_ON_NODE", "0")) or None
        # As in 2, a100:2 or a100:1,t4:1.
        task_gpus = sum(map(int, re.findall(r"(?:^|[:,])(\d+)(?=,|$)", environ.get("SLURM_GPUS_PER_TASK", ""))))
        return Step(f"{job}.{step}", nodes, tasks, *_place(environ, tasks), first_port, node_gpus, task_gpus)
    except (KeyError, ValueError) as error:
        raise SpecError(f"Slurm's step variables are incomplete: {error}", "start the job with srun") from None


def _place(environ: Mapping[str, str], tasks: list[int]) -> tuple[int, int]:
    """This task's node, and its number there."""
    places = [(node, task) for node, count in enumerate(tasks) for task in range(count)]
    if "SLURM_NODEID" in environ and "SLURM_LOCALID" in environ:
        return places[places.index((int(environ["SLURM_NODEID"]), int(environ["SLURM_LOCALID"])))]
    if int(environ["SLURM_PROCID"]) not in range(len(places)):
        raise ValueError(f"SLURM_PROCID is {environ['SLURM_PROCID']}, of {len(places)} tasks")
    return places[int(environ["SLURM_PROCID"])]


def allocated_indices(environ: Mapping[str, str], present: int) -> list[str] | None:
    """For a job without CUDA_VISIBLE_DEVICES: the node's indices of its GPUs, or None if it may use all it sees."""
    if "SLURM_JOB_ID" not in environ or environ.get("TFLAUNCH_GRANTED"):
        return None
    count = environ.get("SLURM_GPUS_ON_NODE", "")
    if not count.isdecimal():
        return []
    if present <= int(count):  # A device cgroup hides the others.
        return None
    return (environ.get("SLURM_STEP_GPUS") or environ.get("SLURM_JOB_GPUS", "")).split(",")


def foreign_gpus_warning(environ: Mapping[str, str], chosen: Sequence[int], present: int) -> str | None:
    """For a batch file that sets CUDA_VISIBLE_DEVICES itself, on a node where no device cgroup hides the others."""
    # A job inherits the variable of the step that submitted it, so either may be the true one.
    given = {index for name in GPU_LISTS for index in re.findall(r"\d+", environ.get(name, ""))}
    named = environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    foreign = [str(index) for index in chosen if str(index) in named and str(index) not in given]
    allocated = allocated_indices(environ, present)
    if not (given and foreign and allocated):
        return None
    return (
        f"CUDA_VISIBLE_DEVICES names GPU {', '.join(foreign)}, but Slurm gave this job GPU {', '.join(allocated)}, and "
        "the others may belong to other jobs\n  fix: do not set CUDA_VISIBLE_DEVICES in a Slurm job"
    )


def unused_nodes_warning(environ: Mapping[str, str]) -> str | None:
    """For workers that were started by the batch script itself."""
    nodes = environ.get("SLURM_JOB_NUM_NODES", "1")
    if nodes == "1" or "SLURM_STEP_NUM_TASKS" in environ:
        return None
    fix = "start a task for each worker, with `srun tflaunch run ...`; `tflaunch render slurm` writes such a file"
    return f"Slurm gave this job {nodes} nodes, but all of its workers run on this one\n  fix: {fix}"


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
