"""Telling the user when training goes on without the job's strategy."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator

import tensorflow as tf

from tflaunch.inside.compat import tensorflow as compat
from tflaunch.inside.compat.protocols import Nest
from tflaunch.inside.job import Job, ScriptStrategy
from tflaunch.inside.notices import script_place
from tflaunch.inside.patches import Feature, Patch
from tflaunch.inside.replicas.strategy import NOTE_STRATEGY, local_devices
from tflaunch.protocol.errors import SpecError

HOW_TO_DISTRIBUTE = "make the variables under tflaunch.strategy().scope(), and run each step with its run()"


class _Fits:
    def __init__(self) -> None:
        self.numbers = itertools.count(1)


class _Thread(threading.local):
    # The number of the fit that this thread is in. Each fit has its own notices.
    fit = 0


@contextlib.contextmanager
def reported_by_fit(job: Job) -> Iterator[None]:
    """Within this, training is `fit`'s, which says for itself where it runs."""
    thread = job.state(_Thread)
    before, thread.fit = thread.fit, next(job.state(_Fits).numbers)
    try:
        yield
    finally:
        thread.fit = before


def on_one_device(job: Job, cause: str, fix: str, *, trains: bool = True) -> None:
    """Say that the other devices sit idle. In a cluster, each worker would train a model of its own: an error."""
    place = script_place()
    if job.plan.strategy == "multi_worker":
        if trains:
            job.fail(SpecError(f"{place}: {cause}, so it cannot be spread over the workers", fix))
    elif job.plan.strategy == "mirrored" and (idle := len(local_devices()) - 1):
        job.notice(
            f"warning: {place}: {cause}, so training runs on one device and {idle} other(s) sit idle; "
            f"to use them, {fix}",
            f"{place} {cause} {job.state(_Thread).fit}",
        )


def _undistributed(job: Job) -> bool:
    has_own = job.strategies.script is not ScriptStrategy.NONE
    return not (has_own or tf.distribute.has_strategy() or job.state(_Thread).fit)


def _tape_gradient(job: Job, gradient: Callable[..., Nest], tape: object, target: Nest, sources: Nest) -> Nest:
    # Gradients for an input, as in a saliency map, train nothing.
    if _undistributed(job) and any(getattr(source, "trainable", False) for source in tf.nest.flatten(sources)):
        on_one_device(job, "this training step has no strategy", HOW_TO_DISTRIBUTE)
    return gradient(tape, target, sources)


def _new_session(job: Job, new: Callable[..., None], *arguments: object) -> None:
    new(*arguments)
    if _undistributed(job) and job.plan.strategy == "mirrored":
        job.notice(
            f"warning: {script_place()}: a v1 session runs on one device and the others sit idle; to use them, "
            "place its work with tf.device and set `strategy: none`",
            "session",
        )


def _v1_apply_gradients(job: Job, apply: Callable[[object], object], optimizer: object) -> object:
    if _undistributed(job) and job.plan.strategy == "multi_worker":
        on_one_device(job, "this v1 optimizer has no strategy", HOW_TO_DISTRIBUTE)
    return apply(optimizer)


WARNINGS = Feature(
    "noticing training that leaves devices idle",
    lambda plan: plan.strategy != "none",
    (
        NOTE_STRATEGY,
        Patch(compat.TAPE_GRADIENT, _tape_gradient),
        Patch(compat.NEW_SESSION, _new_session),
        Patch(compat.V1_APPLY_GRADIENTS, _v1_apply_gradients),
    ),
    (compat.DEFAULT_STRATEGY,),
    required=lambda plan: plan.strategy == "multi_worker",
)
