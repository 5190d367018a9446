"""Keeping the replicas' weights the same, and noticing when they or their input are not."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

from tflaunch.inside import snapshot
from tflaunch.inside.cluster.agreeing import agree, broadcast, is_chief
from tflaunch.inside.compat.model import ModelAdapter
from tflaunch.inside.compat.protocols import Variable
from tflaunch.inside.job import Job
from tflaunch.inside.notices import script_place
from tflaunch.inside.replicas import batches
from tflaunch.inside.replicas.batches import Batch
from tflaunch.protocol.errors import SpecError

# GPUs sum in no fixed order, so equal updates may differ in their last digits.
UPDATE_TOLERANCE = 0.01


def sync_with_chief(job: Job, adapter: ModelAdapter, batch: Batch) -> None:
    """At an epoch's first batch: take the chief's variables if they differ, and compare the input."""
    variables = adapter.training_variables()
    values = [variable.numpy() for variable in variables]
    digest = hashlib.sha256()
    for value in values:
        digest.update(value.tobytes())
    ours = [str([value.shape for value in values]), digest.hexdigest(), batches.fingerprint(batch.data)]
    shapes, digests, inputs = map(set, zip(*agree(job, "epoch", ours)))
    if len(shapes) > 1:
        job.fail(SpecError(f"{script_place()}: the workers have built different models"))
    if len(digests) > 1:
        chiefs = snapshot.from_bytes(broadcast(job, snapshot.to_bytes(values) if is_chief(job) else b""))
        for variable, value in zip(variables, chiefs):
            variable.assign(value)
    if len(inputs) > 1:
        job.notice(
            f"warning: {script_place()}: the workers' batches differ, so in an epoch some rows may be "
            "seen twice and others not at all; give the input's random generator a seed",
            "batches differ",
        )


def check_batch_size(job: Job, batch: Batch | None) -> None:
    if len(set(sizes := agree(job, "batch", batch.rows if batch else "none"))) > 1:
        job.fail(
            SpecError(
                f"{script_place()}: the workers read different input: this step's rows are {sizes}",
                "give every worker the same dataset; tflaunch splits each batch among them",
            )
        )


def check_update(job: Job, adapter: ModelAdapter, before: list[tuple[Variable, Any]]) -> None:
    """Raise unless a step has changed each weight, given with its earlier value, alike on every replica."""
    # An update is compared by its length and one projection, which are cheap to send to other workers.
    ours = []
    for weight, old in before:
        storage = adapter.storage(weight)
        copies = getattr(storage, "values", [storage])
        changes = [np.ravel(copy.numpy().astype("float64") - old.astype("float64")) for copy in copies]
        ours.append([[float(np.linalg.norm(each)), float(each @ np.cos(np.arange(each.size)))] for each in changes])
    for (weight, _), *workers in zip(before, *agree(job, "update", ours)):
        summaries = np.concatenate(workers)
        if np.ptp(summaries, axis=0).max() > UPDATE_TOLERANCE * summaries[:, 0].max() + 1e-7:
            raise ValueError(f"each replica updates {weight.path} differently")
