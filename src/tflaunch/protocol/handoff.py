"""The plan as the launcher hands it to one worker's processes, in TFLAUNCH_PLAN."""

import json
from typing import Any, Dict, List, Mapping, NamedTuple, Optional, Tuple, Union, get_args, get_origin

from tflaunch.protocol.errors import SpecError

PLAN_VARIABLE = "TFLAUNCH_PLAN"
VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"
GROWTH_VARIABLE = "TF_FORCE_GPU_ALLOW_GROWTH"
# Set by a rendered CI job: github or gitlab.
CI_VARIABLE = "TFLAUNCH_CI"
# What a fingerprint calls the process that the launcher starts, if that is Python.
MAIN_PROCESS = "main"


class Handoff(NamedTuple):
    """`read_handoff` checks values against these annotations, so they are written as Python 3.8 can evaluate them."""

    uuids: List[str]
    totals_mib: Dict[str, int]
    # Per logical device. A GPU without an entry has no limit.
    limits_mib: Dict[str, int]
    split: int = 1
    growth: bool = True
    # How many pieces a replica's batch runs in. 0 is as many as it needs.
    pieces: int = 1
    # Set if the lease books the limit, once for all processes with this name. Another may wait so long for room.
    booking: Optional[str] = None
    wait_s: float = 0.0
    # The launcher's Python.
    launcher: str = ""
    stall_s: float = 0.0
    fallback_to_cpu: bool = False
    # What the job asked of its GPUs, so that a nested run need not ask again.
    exclusive: bool = False
    idle: bool = False
    strategy: str = "none"
    strategy_named: bool = False
    scope: str = "fit"
    all_reduce: str = "auto"
    batch_norm: str = "auto"
    precision: Optional[str] = None
    deterministic: bool = False
    seed: Optional[int] = None
    threads: Optional[int] = None
    cpu_devices: int = 1
    soft_placement: Optional[bool] = None
    log_placement: bool = False
    cache_dir: Optional[str] = None
    hardware: str = ""
    driver_version: str = ""
    # By UUID. The launcher may not know the job's TensorFlow, so the job checks these against its own.
    capabilities: Dict[str, str] = {}  # noqa: RUF012
    # The codes of the warnings that the launcher has given about these GPUs.
    cautions: Tuple[str, ...] = ()
    quiet: bool = False
    # After `configure()`, a failure is raised and does not end the process.
    raises: bool = False
    checkpoint_dir: Optional[str] = None
    fit_ledger: Optional[str] = None
    on_change: str = "stop"
    # How often to save besides at each epoch's end, and how long a signalled job may take to reach a save.
    save_every_s: Optional[float] = None
    save_every_steps: Optional[int] = None
    grace_s: float = 60.0
    trace_dir: Optional[str] = None
    # See progress.py.
    progress_dir: Optional[str] = None
    # For a further local worker, whose fits are the same as the first one's.
    repeats_fits: bool = False
    # Where the job's fingerprint goes: for its checkpoints, and for the sweep that it is a trial of.
    fingerprint_log: Optional[str] = None
    trial_log: Optional[str] = None
    # The workers that train together, the chief first. Empty outside a cluster.
    peers: Tuple[str, ...] = ()
    rank: int = 0
    peer_timeout: float = 0.0
    shared_seed: Optional[int] = None
    # Where the launcher cannot know the job's Python: a file to list its versions in, and those that it must have.
    versions_log: Optional[str] = None
    expected_versions: Optional[Dict[str, str]] = None

    def needs_its_strategy(self) -> bool:
        """Whether the job must not go on without it, as opposed to one that `auto` chose on one machine."""
        return self.strategy_named or self.strategy == "multi_worker"

    def wants_pieces(self) -> bool:
        return self.pieces != 1

    def within(self, outer: "Handoff") -> "Handoff":
        """This plan as part of the job that `outer` began: in the same cluster, and with the same checkpoints."""
        shared = ("peers", "rank", "shared_seed", "checkpoint_dir", "fit_ledger", "fingerprint_log")
        saving = ("on_change", "save_every_s", "save_every_steps", "grace_s")
        return self._replace(**{key: getattr(outer, key) for key in (*shared, *saving)})

    def checked_for(self, outer: "Handoff") -> "Handoff":
        """This plan, still listing versions and inputs for the `--report`, `--expect` or sweep around it.

        With no limit of its own, it has the outer run's, and shares that one's booking.
        """
        expected = {**(outer.expected_versions or {}), **(self.expected_versions or {})}
        logs = self._replace(versions_log=outer.versions_log, trial_log=self.trial_log or outer.trial_log)
        return logs._replace(expected_versions=expected or None, booking=self.booking or outer.booking)

    def encode(self) -> str:
        return json.dumps(self._asdict(), separators=(",", ":"))


def read_handoff(environ: Mapping[str, str], variable: str = PLAN_VARIABLE) -> Optional[Handoff]:
    text = environ.get(variable)
    if not text:
        return None
    try:
        document = json.loads(text)
        if not isinstance(document, dict):
            raise ValueError("it is not a JSON object")
        # A child may have another release of tflaunch installed than the launcher.
        fields = {key: value for key, value in document.items() if key in Handoff._fields}
        for key, annotation in Handoff.__annotations__.items():
            if not _has_type(fields.get(key, Handoff._field_defaults.get(key)), annotation):
                raise ValueError(f"`{key}` is missing or has the wrong type")
    except (ValueError, RecursionError) as error:
        raise SpecError(
            f"{variable} is damaged: {error}", "unset it; only `tflaunch run` should set this variable"
        ) from None
    return Handoff(**fields)


def _has_type(value: object, annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Union:
        return any(_has_type(value, argument) for argument in arguments)
    if origin is dict:
        return isinstance(value, dict) and all(_has_type(item, arguments[1]) for item in value.values())
    if origin in (list, tuple):
        return isinstance(value, (list, tuple)) and all(_has_type(item, arguments[0]) for item in value)
    return type(value) is annotation or (annotation is float and type(value) is int)


def gpus_within(value: Optional[str], uuids: List[str]) -> Tuple[List[str], List[str]]:
    """Read a CUDA_VISIBLE_DEVICES set inside a job, where an index counts within the job's GPUs.

    Returns the GPUs that it leaves, and its entries that lie outside the grant, which are ignored.
    """
    if value is None:
        return uuids, []
    kept: List[str] = []
    outside = []
    for entry in (entry.strip() for entry in value.split(",")):
        if entry.isdecimal():
            matches = uuids[int(entry) :][:1]
        elif entry.startswith(("GPU-", "MIG-")):
            matches = [uuid for uuid in uuids if uuid.startswith(entry)]
        else:
            break  # As in CUDA, anything else ends the list: "" and "-1" hide every GPU.
        if len(matches) != 1:
            outside.append(entry)
        elif matches[0] not in kept:
            kept += matches
    return (uuids if outside and not kept else kept), outside
