"""The plan: what `plan --json` writes."""

from __future__ import annotations

from msgspec import Struct

from tflaunch.plan.cluster import Cluster


class PlannedGpu(Struct, frozen=True, kw_only=True):
    index: int
    label: str
    uuid: str
    name: str
    memory_total_mib: int | None
    compute_capability: str | None
    mig_profile: str | None
    # Which of this machine's workers has it, and as which of its devices.
    worker: int
    devices: tuple[str, ...]
    limit_mib: int | None
    booked_mib: int
    # The code of the warning, if any, that the job's TensorFlow may fail on it.
    caution: str | None = None


class PassedOver(Struct, frozen=True):
    label: str
    uuid: str
    name: str
    reason: str


class MemoryRule(Struct, frozen=True):
    growth: bool
    limit: str | None
    split: int


class Plan(Struct, frozen=True, kw_only=True):
    gpus: tuple[PlannedGpu, ...]
    passed_over: tuple[PassedOver, ...]
    memory: MemoryRule
    strategy: str
    # Processes that this launcher starts; a worker of a cluster starts one.
    local_workers: int
    cluster: Cluster | None
    precision: str | None
    threads: int | None
    driver_version: str | None
    local_indices: bool
    env: dict[str, str]
    notices: tuple[str, ...]
    warnings: tuple[str, ...]

    def gpus_of(self, worker: int) -> list[PlannedGpu]:
        return [gpu for gpu in self.gpus if gpu.worker == worker]
