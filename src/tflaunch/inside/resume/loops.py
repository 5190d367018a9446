"""Knowing whether a training loop is under way, so as to notice one that nothing saves, and draws that cannot be."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import tensorflow as tf

from tflaunch.inside.compat import checkpoints, graphs
from tflaunch.inside.compat import tensorflow as compat
from tflaunch.inside.compat.protocols import Nest
from tflaunch.inside.job import Job
from tflaunch.inside.notices import script_place
from tflaunch.inside.ownership import Author, author_of_frame
from tflaunch.inside.patches import Feature, Patch
from tflaunch.inside.watch.hooks import watcher_of

UNSAVED_DRAWS = (
    "warning: the training step draws from tf.random, whose state cannot be saved, so the numbers will "
    "differ from an uninterrupted run's; draw from a keras.random.SeedGenerator or a tf.random.Generator"
)
# Its name among the values that a checkpoint lacks.
SEEDED_DRAWS = "tf.random.*(seed=...)"


class _Loops:
    def __init__(self) -> None:
        # The thread of each `fit` and `steps`.
        self.threads: list[int] = []
        self.seeded_draws = 0
        # Called with each dataset that gets a new iterator.
        self.on_pass: list[Callable[[Any], None]] = []


@contextlib.contextmanager
def running(job: Job) -> Iterator[None]:
    threads, thread = job.state(_Loops).threads, threading.get_ident()
    threads.append(thread)
    watcher = watcher_of(job) if job.plan.checkpoint_dir else None
    try:
        with watcher.in_loop() if watcher else contextlib.nullcontext():
            yield
    finally:
        threads.remove(thread)


def seeded_draws(job: Job) -> int:
    """How many the project's code has made eagerly. TensorFlow keeps a counter for each such seed to itself."""
    return job.state(_Loops).seeded_draws


@contextlib.contextmanager
def noting_passes(job: Job, note: Callable[[Any], None]) -> Iterator[None]:
    job.state(_Loops).on_pass.append(note)
    try:
        yield
    finally:
        job.state(_Loops).on_pass.remove(note)


def _new_iterator(job: Job, make: Callable[[object, object], None], iterator: object, dataset: object) -> None:
    make(iterator, dataset)
    for note in job.state(_Loops).on_pass if dataset is not None and tf.executing_eagerly() else ():
        note(dataset)


def _operation_seed(job: Job, get_seed: Callable[[object], object], seed: object) -> object:
    if seed is not None and job.state(_Loops).threads and tf.executing_eagerly():
        frame: FrameType | None = sys._getframe()
        while frame and (module := frame.f_globals.get("__name__", "")).startswith(("tensorflow", "tflaunch")):
            frame = None if module.startswith("tensorflow.python.data") else frame.f_back
        job.state(_Loops).seeded_draws += bool(frame and author_of_frame(frame) is Author.PROJECT)
    return get_seed(seed)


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


UNSAVED_LOOPS = Feature(
    "noticing training that is not saved",
    lambda plan: plan.checkpoint_dir,
    (Patch(compat.TAPE_GRADIENT, _tape_gradient),),
    required=lambda plan: False,
)
# Without it, a resumed run could get other numbers and not know.
DRAWS_AND_PASSES = Feature(
    "checkpoint.dir",
    lambda plan: plan.checkpoint_dir,
    (Patch(graphs.OPERATION_SEED, _operation_seed), Patch(checkpoints.NEW_ITERATOR, _new_iterator)),
)
