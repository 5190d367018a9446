"""Knowing whether a training loop is under way, so as to warn of one that nothing saves."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

import tensorflow as tf

from tflaunch.inside.compat import checkpoints
from tflaunch.inside.compat import tensorflow as compat
from tflaunch.inside.compat.protocols import Nest
from tflaunch.inside.job import Job
from tflaunch.inside.notices import script_place
from tflaunch.inside.patches import Feature, Patch


class _Loops:
    def __init__(self) -> None:
        # The thread of each `fit` and `steps`.
        self.threads: list[int] = []


@contextlib.contextmanager
def running(job: Job) -> Iterator[None]:
    threads, thread = job.state(_Loops).threads, threading.get_ident()
    threads.append(thread)
    try:
        yield
    finally:
        threads.remove(thread)


def is_nested(job: Job) -> bool:
    """Whether a loop that starts now is part of another's step or callback, and so is skipped with that on a resume."""
    return threading.get_ident() in job.state(_Loops).threads


def _tape_gradient(job: Job, gradient: Callable[..., Nest], tape: object, target: Nest, sources: Nest) -> Nest:
    # Any thread's loop counts, as a strategy runs each replica's step in a thread of its own.
    if not job.state(_Loops).threads and any(getattr(each, "trainable", False) for each in tf.nest.flatten(sources)):
        job.notice(
            f"warning: {script_place()}: checkpoint.dir does not save this training loop; to have it saved, write "
            "`for step in tflaunch.steps(count, model=model, optimizer=optimizer)`",
            "unsaved loop",
        )
    return gradient(tape, target, sources)


ITERATORS = Feature(
    "knowing a loop by its iterator's dataset",
    lambda plan: plan.checkpoint_dir,
    (Patch(checkpoints.NEW_ITERATOR, checkpoints.note_source),),
    required=lambda plan: False,
)
UNSAVED_LOOPS = Feature(
    "noticing training that is not saved",
    lambda plan: plan.checkpoint_dir,
    (Patch(compat.TAPE_GRADIENT, _tape_gradient),),
    required=lambda plan: False,
)
