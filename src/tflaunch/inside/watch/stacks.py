"""What a thread that makes no progress is waiting for, from the stacks of the process's threads."""

from __future__ import annotations

import sys
import threading
import traceback
from types import FrameType
from typing import NamedTuple

from tflaunch.inside.compat import autograph
from tflaunch.inside.ownership import Author, author_of_frame

INPUT, CALLBACK, WORKER, STEP, SCRIPT = "input", "a callback", "another worker", "the step", "the script's own code"
# Parts of modules' names. The innermost frame that has one decides.
MARKS = {
    INPUT: ("iterator_ops", "data_adapter", "reading_ahead", "script_ops"),
    CALLBACK: ("keras.callbacks", "keras.src.callbacks"),
    WORKER: ("tflaunch.protocol.peers",),
}
# A function of the script's that TensorFlow runs for a dataset, as opposed to one that a layer calls.
GENERATOR_MARK = "tensorflow.python.data."


class Waiting(NamedTuple):
    reason: str
    # The innermost line of the project's, if any.
    place: str | None


def waiting_of(thread: int) -> Waiting:
    tops = sys._current_frames()
    del tops[threading.get_ident()]  # This frame would refer to itself, and keep the others' variables alive.
    stacks = {each: [frame for frame, _ in traceback.walk_stack(top)] for each, top in tops.items()}
    own = stacks.pop(thread, [])
    reason = _reason(own)
    # Keras 2 reads its input inside the step's graph.
    if reason == STEP and any(_place(each) and _runs(each, GENERATOR_MARK) for each in stacks.values()):
        reason = INPUT
    # Generators, and some callbacks, run in other threads.
    helpers = (each for each in stacks.values() if reason in MARKS and _reason(each) == reason)
    return Waiting(reason, next(filter(None, map(_place, (*helpers, own))), None))


def _reason(stack: list[FrameType]) -> str:
    marked = (reason for frame in stack for reason, marks in MARKS.items() if _runs([frame], *marks))
    innermost = [frame for frame in stack if author_of_frame(frame) is not Author.PYTHON][:1]
    return next(marked, STEP if _runs(innermost, "tensorflow.", "keras.") else SCRIPT)


def _runs(stack: list[FrameType], *marks: str) -> bool:
    return any(mark in str(frame.f_globals.get("__name__")) for frame in stack for mark in marks)


def _place(stack: list[FrameType]) -> str | None:
    frame = next((each for each in stack if author_of_frame(each) is Author.PROJECT), None)
    return "{}:{}".format(*autograph.place_of(frame)) if frame else None
