"""The plan as the launcher hands it to one worker's processes, in TFLAUNCH_PLAN."""

import json
from collections.abc import Mapping
from typing import NamedTuple

PLAN_VARIABLE = "TFLAUNCH_PLAN"
VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"
GROWTH_VARIABLE = "TF_FORCE_GPU_ALLOW_GROWTH"
# A file in the fit ledger: the job has been told to stop.
STOP_MARK = "stopping"


class Handoff(NamedTuple):
    uuids: list[str]
    totals_mib: dict[str, int]
    # Per logical device. A card without an entry has no limit.
    limits_mib: dict[str, int]
    split: int = 1
    growth: bool = True
    fallback_to_cpu: bool = False
    strategy: str = "none"
    strategy_named: bool = False
    scope: str = "fit"
    all_reduce: str = "auto"
    precision: str | None = None
    deterministic: bool = False
    seed: int | None = None
    threads: int | None = None
    cpu_devices: int = 1
    soft_placement: bool | None = None
    log_placement: bool = False
    cache_dir: str | None = None
    hardware: str = ""
    quiet: bool = False
    # After `configure()`, a failure is raised and does not end the process.
    raises: bool = False
    checkpoint_dir: str | None = None
    fit_ledger: str | None = None
    trace_dir: str | None = None
    # The workers that train together, the chief first. Empty outside a cluster.
    peers: tuple[str, ...] = ()
    rank: int = 0
    peer_timeout: float = 0.0
    shared_seed: int | None = None

    def within(self, outer: "Handoff") -> "Handoff":
        """This plan as part of the job that `outer` began: in the same cluster, and with the same checkpoints."""
        shared = ("peers", "rank", "shared_seed", "checkpoint_dir", "fit_ledger")
        return self._replace(**{key: getattr(outer, key) for key in shared})

    def encode(self) -> str:
        return json.dumps(self._asdict(), separators=(",", ":"))


def read_handoff(environ: Mapping[str, str]) -> Handoff | None:
    text = environ.get(PLAN_VARIABLE)
    if not text:
        return None
    # A child may have another release of tflaunch installed than the launcher.
    return Handoff(**{key: value for key, value in json.loads(text).items() if key in Handoff._fields})


def cards_within(value: str | None, uuids: list[str]) -> tuple[list[str], list[str]]:
    """Read a CUDA_VISIBLE_DEVICES set inside a job, where an index counts within the job's cards.

    Returns the cards that it leaves, and its entries that lie outside the grant, which are ignored.
    """
    if value is None:
        return uuids, []
    cards: list[str] = []
    outside = []
    for entry in (entry.strip() for entry in value.split(",")):
        if entry.isdecimal():
            matches = uuids[int(entry) :][:1]
        elif entry.startswith(("GPU-", "MIG-")):
            matches = [uuid for uuid in uuids if uuid.startswith(entry)]
        else:
            break  # As in CUDA, anything else ends the list: "" and "-1" hide every card.
        if len(matches) != 1:
            outside.append(entry)
        elif matches[0] not in cards:
            cards += matches
    return (uuids if outside and not cards else cards), outside
