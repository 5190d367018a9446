"""What `memory.microbatch` has come to in this process, for the step, its checkpoint and the out-of-memory message."""

from __future__ import annotations

import weakref

from tflaunch.inside.job import Job
from tflaunch.inside.notices import script_place


class Microbatches:
    def __init__(self) -> None:
        # By model: the pieces that `auto` has found it to need.
        self.needed: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        # By the line of a `fit`: why its batches run whole.
        self.refusals: dict[str, str] = {}

    def count(self, job: Job, model: object) -> int:
        return job.plan.pieces or self.needed.get(model, 1)

    def refuse(self, job: Job, cause: str) -> None:
        place = script_place()
        self.refusals[place] = cause
        job.notice(f"warning: {place}: memory.microbatch is not applied, so each batch runs whole: {cause}")
