"""Every key of the spec: its type once read, its kind of value, its help and its default."""

import re
from operator import attrgetter
from typing import Annotated

from msgspec import field

from tflaunch.spec.checkpoint import Checkpoint
from tflaunch.spec.deploy import Deploy
from tflaunch.spec.document import Node
from tflaunch.spec.gpu_kinds import CAPABILITY, DEVICE_IDS, EXCLUDED_IDS, GPUS_SHORT_FORM, NAMES, expand_gpus
from tflaunch.spec.kinds import BOOLEAN, DURATION, PATH, Kind, Percent, Refused, choice, integer, pattern, size, text_of
from tflaunch.spec.report import Report
from tflaunch.spec.section import Section, ShortForm
from tflaunch.spec.sweep import Sweep

# A smaller bare number was more likely meant as GiB.
GPU_SIZE = size(smallest_bare=256)
STRATEGY = choice("auto", "none", "one_device", "mirrored", "multi_worker")
MIG_PROFILE = pattern("a MIG profile such as 1g.10gb", r"(\dc\.)?\dg\.\d+gb([+-][a-z.]+)?", lower=True)
KEYS_FOR_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "gpus",
    "NVIDIA_VISIBLE_DEVICES": "gpus",
    "TF_FORCE_GPU_ALLOW_GROWTH": "memory.growth",
    "TF_CONFIG": "workers",
}


def _read_variables(node: Node) -> dict[str, str | None]:
    if not isinstance(node.value, dict):
        raise Refused("write each as `NAME: value`")
    for name, value in node.value.items():
        key = Node(name, value.key_place or value.place, quoted=True)
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise Refused("a name has letters, digits and underscores; write each as `NAME: value`", key)
        if name in KEYS_FOR_VARIABLES:
            raise Refused(f"tflaunch sets this variable; use `{KEYS_FOR_VARIABLES[name]}`", key)
        if name.startswith("TFLAUNCH_"):
            raise Refused("tflaunch reads this variable before the spec; export it in your shell instead", key)
    return {name: None if value.is_null else text_of(value) for name, value in node.value.items()}


VARIABLES = Kind("a mapping of variable names to text", _read_variables, dict[str, str | float | bool | None])


class Gpus(Section, frozen=True):
    short_form = ShortForm(expand_gpus, GPUS_SHORT_FORM)

    device_ids: Annotated[
        tuple[str, ...],
        DEVICE_IDS,
        "These GPUs, in this order: `nvidia-smi` indices, UUIDs or their prefixes, or MIG slices (`1:0`).",
    ] = ()
    count: Annotated[
        int | str,
        integer(0, 1024, "all"),
        "How many GPUs each worker gets, or `all`. Those with the most free memory are chosen.",
    ] = 1
    among: Annotated[tuple[str, ...], DEVICE_IDS, "`count` chooses among these GPUs."] = ()
    exclude: Annotated[tuple[str, ...], EXCLUDED_IDS, "Never these GPUs."] = ()
    name: Annotated[
        tuple[str, ...],
        NAMES,
        "Only GPUs with these words in their name, or with one of a list. A10 does not match an A100.",
    ] = ()
    min_memory: Annotated[int | None, GPU_SIZE, "Only GPUs sold with at least this much memory."] = None
    min_free_memory: Annotated[int | None, GPU_SIZE, "A GPU with less memory free counts as busy."] = None
    min_compute: Annotated[
        tuple[int, int] | None, CAPABILITY, "Only GPUs of this compute capability, such as 8.0, or later."
    ] = None
    mig: Annotated[str | None, MIG_PROFILE, "MIG slices of this profile, such as 1g.10gb, instead of whole GPUs."] = (
        None
    )
    exclusive: Annotated[bool, BOOLEAN, "No other tflaunch job shares these GPUs."] = False
    idle: Annotated[bool, BOOLEAN, "Only GPUs on which no other program computes."] = False
    wait: Annotated[float, DURATION, "How long to queue for busy GPUs."] = 0.0
    fallback: Annotated[str, choice("error", "cpu"), "What to do when the GPUs are missing, broken or busy."] = "error"


class Memory(Section, frozen=True):
    growth: Annotated[bool, BOOLEAN, "Take GPU memory as it is needed, not the whole limit or GPU at the start."] = True
    limit: Annotated[
        int | Percent | None,
        size(64, percent=True),
        "The most for each logical device in each process, such as 3GiB or 25%. The CUDA context comes on top.",
    ] = None
    split: Annotated[int, integer(1, 64), "Logical devices per GPU."] = 1
    microbatch: Annotated[
        int | str,
        integer(1, 4096, "auto"),
        "Run each batch of `fit` in this many pieces, with one update; auto finds how many it needs.",
    ] = 1


class Strategy(Section, frozen=True):
    short_form = ShortForm(lambda node: {"kind": node}, STRATEGY.written_as)

    kind: Annotated[
        str, STRATEGY, "How training uses the devices; auto is mirrored for several, and multi_worker in a cluster."
    ] = "auto"
    scope: Annotated[
        str,
        choice("fit", "script"),
        "Apply the strategy to Keras's calls, or put the whole script in its scope, with no check.",
    ] = "fit"
    all_reduce: Annotated[str, choice("auto", "nccl", "copy", "one_device"), "How gradients are summed."] = "auto"
    batch_norm: Annotated[
        str,
        choice("auto", "synchronized", "per_replica"),
        "Whose statistics batch norm uses; auto takes the whole batch's if a replica has under 32 rows.",
    ] = "auto"


class Workers(Section, frozen=True):
    short_form = ShortForm(lambda node: {"count": node}, int)

    count: Annotated[int, integer(1, 1024), "Processes that train together."] = 1
    timeout: Annotated[float, DURATION, "How long a worker waits for the others to start."] = 900.0


class Timeout(Section, frozen=True):
    short_form = ShortForm(lambda node: {"total": node}, DURATION.written_as)

    total: Annotated[float, DURATION, "Save, and end the job with 124, when it has run this long. 0 is no limit."] = 0.0
    stall: Annotated[float, DURATION, "The same, when training has made no progress for this long."] = 0.0

    @property
    def is_set(self) -> bool:
        return bool(self.total or self.stall)


class Runtime(Section, frozen=True):
    precision: Annotated[
        str | None,
        choice("float32", "mixed_float16", "mixed_bfloat16", "auto"),
        "Keras's dtype policy; auto is the best mixed one that every GPU has.",
    ] = None
    deterministic: Annotated[
        bool, BOOLEAN, "Use only deterministic kernels. The seed is then 0, unless you give one."
    ] = False
    seed: Annotated[
        int | None, integer(0, 2**32 - 1), "Seeds Python, NumPy, TensorFlow and Keras, but not in a pool's workers."
    ] = None
    threads: Annotated[int | str, integer(1, 4096, "auto"), "Thread pool size; auto follows the CPU quota."] = "auto"
    cpu_devices: Annotated[int, integer(1, 64), "Logical CPUs, to try a multi-GPU job on a machine without GPUs."] = 1
    soft_placement: Annotated[bool | None, BOOLEAN, "Run an operation on another device if its own cannot run it."] = (
        None
    )
    log_placement: Annotated[bool, BOOLEAN, "Log the device of every operation."] = False
    allocator: Annotated[
        str,
        choice("default", "cuda_malloc_async"),
        "TensorFlow's GPU allocator. Only the default one enforces a limit.",
    ] = "default"
    cache: Annotated[
        str | None,
        PATH,
        "A folder that keeps compiled kernels between runs. Jobs can share it, and nothing is ever removed.",
    ] = None


class Spec(Section, frozen=True):
    version: Annotated[int, integer(1, 1), "The version of the spec's format."] = 1
    gpus: Annotated[Gpus | None, Gpus, "Which GPUs the job gets; by default, all of them."] = None
    memory: Annotated[Memory, Memory, "How it uses their memory."] = Memory()
    strategy: Annotated[Strategy, Strategy, "How it trains on several devices."] = Strategy()
    workers: Annotated[Workers, Workers, "How many processes train together."] = Workers()
    runtime: Annotated[Runtime, Runtime, "TensorFlow's other settings."] = Runtime()
    checkpoint: Annotated[Checkpoint, Checkpoint, "Saving and resuming training."] = Checkpoint()
    timeout: Annotated[Timeout, Timeout, "When to give up on the job."] = Timeout()
    report: Annotated[Report, Report, "The record of the run."] = Report()
    sweep: Annotated[Sweep, Sweep, "Trials for `sweep`, `render k8s` and `render slurm`."] = Sweep()
    env: Annotated[dict[str, str], VARIABLES, "Environment variables for the job, exactly as typed."] = field(
        default_factory=dict
    )
    deploy: Annotated[Deploy, Deploy, "How the job runs in a container or on a cluster."] = Deploy()

    def path(self, key: str) -> str | None:
        """The value of a key such as report.dir."""
        path: str | None = attrgetter(key)(self)
        return path
