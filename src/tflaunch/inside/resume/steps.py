"""`tflaunch.steps`: a range that saves and resumes a hand-written training loop."""

from __future__ import annotations

import contextlib
import functools
import linecache
import re
from collections.abc import Iterator
from types import FrameType
from typing import Any

from tflaunch.inside.job import Job
from tflaunch.inside.resume import format as checkpoint
from tflaunch.inside.resume import loops, stopping
from tflaunch.inside.resume.loop_state import LoopState
from tflaunch.inside.resume.matching import Claim
from tflaunch.inside.resume.saving import Saver

# Such a loop has no epochs, so without checkpoint.every it saves this often.
DEFAULT_EVERY_S = 600.0


class Steps:
    """`caller` is the frame whose `for` statement goes through this."""

    def __init__(self, job: Job, numbers: range, named: dict[str, object], caller: FrameType) -> None:
        self._job = job
        self._numbers = numbers
        self._named = named
        self._caller = caller

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[int]:
        job, numbers = self._job, self._numbers
        if loops.is_nested(job) or not numbers:
            yield from numbers
        elif job.plan.peers and not job.peers:
            job.notice("warning: checkpoint.dir does not cover workers that each train a model of their own")
            yield from numbers
        else:
            state = LoopState(job, numbers, self._named, self._caller)
            with contextlib.closing(state), loops.running(job), stopping.around_handlers(
                job, state.changes.in_handler
            ), loops.noting_passes(job, state.passes.note):
                yield from _saved_steps(job, numbers, state, self._caller)


def _saved_steps(job: Job, numbers: range, state: LoopState, caller: FrameType) -> Iterator[int]:
    claim = Claim(job, state.key, len(numbers))
    path, resumes = claim.settle()
    saved = checkpoint.load(job, path) if resumes else None
    done = saved["epoch"] if saved else 0
    saver = Saver(claim, path, done, all_capture=True, default_s=DEFAULT_EVERY_S)
    with contextlib.closing(claim), contextlib.closing(saver):
        if saved:
            job.notice(f"resuming from {path}: this loop had done {done} of {len(numbers)} steps")
            yield from _restored(job, state, saved, numbers)
            if other := state.difference(saved):
                checkpoint.refuse(job, path, other)
            saved = None
        saver.guard.start()
        for count, number in enumerate(numbers[done:], done + 1):
            saver.guard.in_step = True
            try:
                yield number
            except GeneratorExit:
                # Python ends the iterator alike for an exception, which leaves the loop unfinished.
                line = linecache.getline(caller.f_code.co_filename, caller.f_lineno)
                if not re.search(r"(^|:)\s*(break|return)\b", line) or stopping.script_was_signalled(job):
                    raise
                break
            saver.guard.in_step = False
            state.note_first_step()
            saver.between_steps(functools.partial(state.capture, count), steps=1, now=count == len(numbers))
        claim.mark_done()


def _restored(job: Job, state: LoopState, saved: dict[str, Any], numbers: range) -> Iterator[int]:
    state.build_optimizers(saved)
    reason = None
    if state.difference(saved):
        reason = "make the variables; build the model first to avoid that"
    elif saved["repeats_first_step"]:
        reason = "trace its tf.function with the values that it started with; a tf.Variable avoids that"
    if reason:
        job.notice(f"step {numbers[0]} runs once more, to {reason}")
        yield numbers[0]
        state.note_first_step()
    if not state.difference(saved):
        state.restore(saved, steps_run=int(bool(reason)))
