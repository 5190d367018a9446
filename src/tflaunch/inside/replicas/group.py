"""The replicas that share a call: those of every worker for `fit`, and this process's for `evaluate` and `predict`."""

from __future__ import annotations

from typing import NamedTuple, TypeVar

from tflaunch.inside.cluster.agreeing import agree
from tflaunch.inside.compat.model import Mode, ModelAdapter
from tflaunch.inside.compat.protocols import Strategy
from tflaunch.inside.job import Job

Value = TypeVar("Value")


class Group:
    """With `in_pieces`, each replica takes its rows a few at a time."""

    def __init__(self, job: Job, strategy: Strategy, spans_workers: bool, in_pieces: bool = False) -> None:
        self.job = job
        self.strategy = strategy
        self.spans_workers = spans_workers
        self.in_pieces = in_pieces
        self.where = "in pieces" if in_pieces else "on the replicas"
        self.whose = "the whole batch's" if in_pieces else "one device's"
        self.replicas = strategy.num_replicas_in_sync
        # This process's replicas, and the number of the first of them.
        self.devices: tuple[str, ...] = strategy.extended.worker_devices
        self.first = job.plan.rank * len(self.devices) if spans_workers else 0
        self.on_gpus = "GPU" in self.devices[0]

    def agree(self, point: str, value: Value) -> list[Value]:
        """Every worker's value, by rank."""
        return agree(self.job, point, value) if self.spans_workers else [value]

    def own_rows(self, rows: int) -> range:
        """The rows of a batch that this process's replicas take. A worker may not have decoded the others."""
        return range(self.first * rows // self.replicas, (self.first + len(self.devices)) * rows // self.replicas)


class Task(NamedTuple):
    """One kind of step of one model, and the replicas that are to run it."""

    job: Job
    adapter: ModelAdapter
    mode: Mode
    group: Group
