"""The one rule for reusing earlier work: a fit's, a loop's or a trial's. docs/how-it-works.md states it."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from tflaunch.reuse.fingerprint import Change


class Action(enum.Enum):
    RESUME = enum.auto()
    # Start again, and keep the earlier work.
    TRAIN = enum.auto()
    # Start again, and remove the earlier work once the job succeeds.
    SET_ASIDE = enum.auto()
    ASK = enum.auto()


ON_CHANGE = {"stop": Action.ASK, "resume": Action.RESUME, "fresh": Action.SET_ASIDE}


class Earlier(NamedTuple):
    """What is known of saved work that has this key."""

    changes: Sequence[Change] = ()
    is_finished: bool = False
    # False for a fit whose key and data say all there is to it.
    rests_on_code: bool = True
    # It read input that cannot be looked into. After a scheduler's restart that is no cause, or a job might never end.
    is_opaque: bool = False
    # What it changed, and could not save.
    unsaved: Sequence[str] = ()
    # An earlier release stored it, without a fingerprint.
    is_upgraded: bool = False

    @property
    def relevant_changes(self) -> list[Change]:
        return [change for change in self.changes if self.rests_on_code or change.is_data]

    @property
    def is_in_doubt(self) -> bool:
        return bool(self.relevant_changes or self.unsaved or (self.is_upgraded and self.is_finished))


def decide(earlier: Earlier, on_change: str) -> Action:
    if earlier.is_finished and (earlier.is_opaque or earlier.unsaved) and on_change != "resume":
        return Action.TRAIN
    return ON_CHANGE[on_change] if earlier.is_in_doubt else Action.RESUME
