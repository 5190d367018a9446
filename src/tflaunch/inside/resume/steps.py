"""`tflaunch.steps`: a range that saves and resumes a hand-written training loop."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from types import FrameType
from typing import Any

from tflaunch.inside.cluster.agreeing import agree, is_chief
from tflaunch.inside.job import Job
from tflaunch.inside.resume import format as checkpoint
from tflaunch.inside.resume import loops, stopping
from tflaunch.inside.resume.loop_body import LoopBody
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
            body = LoopBody(self._caller)
            yield from _saved_steps(job, numbers, body, LoopState(job, numbers, self._named, body))


def _saved_steps(job: Job, numbers: range, body: LoopBody, state: LoopState) -> Iterator[int]:
    claim = Claim(job, state.identity, len(numbers))
    resumes = is_chief(job) and claim.take_match()
    if is_chief(job) and not resumes:
        claim.take_new()
    name, resumes = agree(job, "steps", (claim.name, resumes))[0]
    path = claim.folder / name
    saved = checkpoint.load(job, path) if resumes else None
    done = saved["epoch"] if saved else 0
    saver = Saver(job, path, done, all_capture=True, default_s=DEFAULT_EVERY_S)
    with loops.running(job), contextlib.closing(claim), contextlib.closing(saver):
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
                if not body.is_leaving_on_purpose() or stopping.script_was_signalled(job):
                    raise
                break
            saver.guard.in_step = False
            saver.between_steps(functools.partial(state.capture, count), steps=1, now=count == len(numbers))
        if claim.name:
            claim.mark_done()


def _restored(job: Job, state: LoopState, saved: dict[str, Any], numbers: range) -> Iterator[int]:
    state.build_optimizers(saved)
    repeats = state.difference(saved) is not None
    if repeats:
        job.notice(f"step {numbers[0]} runs once more, to make the variables; build the model first to avoid that")
        yield numbers[0]
    if not state.difference(saved):
        state.restore(saved, steps_run=int(repeats))
