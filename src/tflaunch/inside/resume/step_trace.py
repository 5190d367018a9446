"""The one-device trace of a fit's step: its checksum, and the variables that it uses."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, NamedTuple

import tensorflow as tf

from tflaunch.inside.compat import checkpoints as compat
from tflaunch.inside.compat.model import Mode, ModelAdapter
from tflaunch.inside.compat.protocols import Nest
from tflaunch.inside.job import Job
from tflaunch.inside.replicas import tracing
from tflaunch.inside.replicas.batches import Batch
from tflaunch.inside.resume import graphs
from tflaunch.inside.resume.digest import Digest
from tflaunch.inside.resume.identity import StepDigest

UNSAVED_DRAWS = (
    "warning: the training step draws from tf.random, whose state cannot be saved, so the numbers will "
    "differ from an uninterrupted run's; draw from a keras.random.SeedGenerator or a tf.random.Generator"
)


class StepTrace(NamedTuple):
    digest: Digest
    variables: list[Any]
    draws_without_variables: bool


class _Traces:
    def __init__(self) -> None:
        # By the model's step function, which `compile` drops, just as Keras's own traces.
        self.kept: weakref.WeakKeyDictionary[object, dict[str, StepTrace]] = weakref.WeakKeyDictionary()


def can_be_traced(adapter: ModelAdapter) -> bool:
    return not (adapter.model.run_eagerly or tf.config.functions_run_eagerly() or adapter.has_own_strategy())


def trace_of(job: Job, adapter: ModelAdapter, function: object, batch: Batch, spec: Nest) -> StepTrace:
    """This builds the model and its optimizer, as the first step would."""
    traces = job.state(_Traces).kept.setdefault(function, {})
    if (key := repr(spec)) not in traces:
        with compat.keras2_seeds_kept(adapter.layers()):
            graph = tracing.one_device_graph(adapter, Mode.TRAIN, batch)
            shapes = (tuple(getattr(each, "shape", None) or ()) for each in tf.nest.flatten(spec))
            if batch.spec is None and any(None in shape[1:] for shape in shapes):
                with contextlib.suppress(Exception):  # The length of the first batch's rows may be a matter of chance.
                    graph = tracing.one_device_graph(adapter, Mode.TRAIN, Batch(batch.data, spec))
        traces[key] = StepTrace(StepDigest(graph), list(graph.variables), graphs.draws_without_variables(graph))
    return traces[key]
