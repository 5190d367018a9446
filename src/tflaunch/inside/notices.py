"""Speaking to the user from inside the job, and ending the job with an error."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import signal
import sys
from types import FrameType
from typing import NoReturn

from tflaunch.inside.compat import autograph
from tflaunch.protocol.errors import GpuUnavailable, TflaunchError, TryLater
from tflaunch.protocol.messages import report_error, say

# A pool replaces a child that exits and never ends, so a child that must end the job tells its parent.
GIVE_UP_SIGNALS = {GpuUnavailable.status: signal.SIGRTMAX - 3, TryLater.status: signal.SIGRTMAX - 5}
LIBRARY_MODULES = (
    "tflaunch",
    "tensorflow",
    "keras",
    "tf_keras",
    "os",
    "subprocess",
    "importlib",
    "collections",
    "contextlib",
)


class Notices:
    """Says each thing once, on the standard error that the process started with."""

    def __init__(self) -> None:
        self.stream = 2
        self._said: set[str] = set()

    def take_over_failures(self) -> None:
        """Prepare to be heard once a test runner has captured standard error, and to hear of a child's failure."""
        with contextlib.suppress(OSError):
            self.stream = fcntl.fcntl(2, fcntl.F_DUPFD_CLOEXEC, 100)
        for status, number in GIVE_UP_SIGNALS.items():
            signal.signal(number, functools.partial(_child_gave_up, status))

    def say_once(self, text: str, topic: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            say(text, self.stream)

    def exit_with(self, error: TflaunchError) -> NoReturn:
        """End the process in a way that no `except` swallows."""
        report_error(error, self.stream)
        _exit(error.status)


def script_place() -> str:
    """The file and line of the user's code that led here."""
    from tflaunch.inside.ownership import Author, author_of_frame

    frame: FrameType | None = sys._getframe()
    outside = []
    while frame:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in LIBRARY_MODULES:
            outside.append(frame)
        frame = frame.f_back
    # A job may be only an installed package's command.
    chosen = next(
        (each for each in outside if author_of_frame(each) is Author.PROJECT), outside[0] if outside else None
    )
    return "{}:{}".format(*autograph.place_of(chosen)) if chosen else "the command"


def _child_gave_up(status: int, number: int, frame: FrameType | None) -> None:
    _exit(status)


def _exit(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    if multiprocessing := sys.modules.get("multiprocessing"):
        parent = multiprocessing.parent_process()
        with contextlib.suppress(OSError):
            if parent and status in GIVE_UP_SIGNALS:
                os.kill(parent.pid, GIVE_UP_SIGNALS[status])
        for child in multiprocessing.active_children():
            child.kill()
    os._exit(status)
