"""Keeping the replicas' weights the same, and noticing when they or their input are not."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

from tflaunch.inside import cluster, state
from tflaunch.inside.fit import batches, parts, snapshot
from tflaunch.protocol.errors import SpecError

# GPUs sum in no fixed order, so equal updates may differ in their last digits.
UPDATE_TOLERANCE = 0.01


def with_chief(model: Any, batch: Any) -> None:
    """At an epoch's first batch: take the chief's variables if they differ, and compare the input."""
    variables = parts.training_variables(model)
    values = [variable.numpy() for variable in variables]
    digest = hashlib.sha256()
    for value in values:
        digest.update(value.tobytes())
    ours = [str([value.shape for value in values]), digest.hexdigest(), batches.fingerprint(batch)]
    shapes, digests, inputs = map(set, zip(*cluster.agree("epoch", ours), strict=True))
    if len(shapes) > 1:
        state.fail(SpecError(f"{state.script_place()}: the workers have built different models"))
    if len(digests) > 1:
        chiefs = snapshot.from_bytes(cluster.broadcast(snapshot.to_bytes(values) if cluster.is_chief() else b""))
        for variable, value in zip(variables, chiefs, strict=True):
            variable.assign(value)
    if len(inputs) > 1:
        state.notice(
            f"warning: {state.script_place()}: the workers' batches differ, so in an epoch some rows may be "
            "seen twice and others not at all; give the input's random generator a seed",
            "batches differ",
        )


def on_batch_size(rows: int | str | None) -> None:
    if len(set(sizes := cluster.agree("batch", rows))) > 1:
        state.fail(
            SpecError(
                f"{state.script_place()}: the workers read different input: this step's rows are {sizes}",
                "give every worker the same dataset; tflaunch splits each batch among them",
            )
        )


def check_update(weights: list[Any], before: list[Any]) -> None:
    """Raise unless a step has changed each weight alike on every replica."""
    # An update is compared by its length and one projection, which are cheap to send to other workers.
    ours = []
    for weight, old in zip(weights, before, strict=True):
        copies = getattr(weight._value, "values", [weight._value])
        changes = [np.ravel(copy.numpy().astype("float64") - old.astype("float64")) for copy in copies]
        ours.append([[float(np.linalg.norm(each)), float(each @ np.cos(np.arange(each.size)))] for each in changes])
    for weight, *workers in zip(weights, *cluster.agree("update", ours), strict=True):
        summaries = np.concatenate(workers)
        if np.ptp(summaries, axis=0).max() > UPDATE_TOLERANCE * summaries[:, 0].max() + 1e-7:
            raise ValueError(f"each replica updates {weight.path} differently")
