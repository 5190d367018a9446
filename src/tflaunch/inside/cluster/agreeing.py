"""Who this worker is, and agreeing with the other workers."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from typing import TypeVar

from tflaunch.inside.job import Job
from tflaunch.inside.notices import script_place
from tflaunch.protocol.errors import SpecError, TryLater

Value = TypeVar("Value")


def is_chief(job: Job) -> bool:
    if job.plan.peers:
        return job.plan.rank == 0
    config = json.loads(os.environ.get("TF_CONFIG") or "{}")
    task, roles = config.get("task", {}), config.get("cluster", {})
    leading = next((role for role in ("chief", "master", "worker") if roles.get(role)), None)
    return not any(roles.values()) or (task.get("type", "worker"), int(task.get("index", 0))) == (leading, 0)


def agree(job: Job, point: str, value: Value) -> list[Value]:
    """Every worker's value at this point of the program, by rank; outside a cluster, just this one's."""
    if job.peers is None:
        return [value]
    with ending_on_failure(job):
        points, values = zip(*job.peers.exchange([point, value]))
    if len(set(points)) > 1:
        job.fail(
            SpecError(
                f"{script_place()}: the workers are at different points of fit ({', '.join(points)})",
                "make the same fit calls, with the same epochs, steps and validation, on every worker",
            )
        )
    return list(values)


def broadcast(job: Job, data: bytes) -> bytes:
    assert job.peers
    with ending_on_failure(job):
        return job.peers.broadcast(data)


@contextlib.contextmanager
def ending_on_failure(job: Job) -> Iterator[None]:
    try:
        yield
    except TryLater as error:
        job.fail(error)
