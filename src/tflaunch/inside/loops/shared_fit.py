"""A fit that the workers share: its input has this worker's rows, and its logs are left to the chief."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tflaunch.inside.cluster import logs, own_rows
from tflaunch.inside.compat.model import ModelAdapter
from tflaunch.inside.compat.protocols import Nest
from tflaunch.inside.job import Job
from tflaunch.inside.patches import is_applied
from tflaunch.inside.replicas.distribution import Distribution


def run(
    job: Job,
    adapter: ModelAdapter,
    distribution: Distribution | None,
    fit: Callable[..., Nest],
    arguments: dict[str, Any],
) -> Nest:
    """`fit` is Keras's, with the script's `arguments` bound by name."""
    replaced = {}
    # Filler is never trained on, as a fit that leaves the replicas of a cluster ends the job.
    if distribution and distribution.on_replicas and is_applied(job, own_rows.SPLIT_INPUT):
        share = own_rows.Share(job.plan.rank, len(job.plan.peers), distribution.group.replicas)
        if split := own_rows.split(arguments.get("x"), share):
            distribution.split_input, replaced["x"] = split, split.dataset
    with logs.left_to_chief(job, adapter.keras, arguments.get("callbacks")):
        return fit(**replaced)
