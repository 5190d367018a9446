"""This process's plan, and how it speaks to the user."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import sys
from types import FrameType
from typing import NoReturn

from tflaunch.protocol.errors import GpuUnavailable, TflaunchError
from tflaunch.protocol.handoff import Handoff
from tflaunch.protocol.messages import report_error, say

# A pool replaces a child that exits and never ends, so a child that must end the job tells its parent.
GIVE_UP_SIGNAL = signal.SIGRTMAX - 3
LIBRARY_MODULES = ("tflaunch", "tensorflow", "keras", "tf_keras", "os", "importlib", "collections", "contextlib")
POOL_ARGUMENTS = ("from multiprocessing.", "--multiprocessing-fork", "joblib.externals.loky.", "loky.backend.")

plan = Handoff([], {}, {})
armed = False
_stream = 2
_listener = 0
_said: set[str] = set()


def take_over_failures() -> None:
    """Prepare `fail` to be heard, even once a test runner has captured standard error."""
    global _stream, _listener
    with contextlib.suppress(OSError):
        _stream = fcntl.fcntl(2, fcntl.F_DUPFD_CLOEXEC, 100)
    signal.signal(GIVE_UP_SIGNAL, _child_gave_up)
    _listener = os.getpid()


def notice(text: str, topic: str = "", *, warning: bool = True) -> None:
    """Say something once for its topic. `--quiet` silences what is not a warning."""
    if (topic or text) not in _said and (warning or not plan.quiet):
        _said.add(topic or text)
        say(text, _stream)


def fail(error: TflaunchError) -> NoReturn:
    """End the job in a way that no `except` swallows. After `configure()`, raise instead."""
    if plan.raises:
        raise error
    report_error(error, _stream)
    _exit(error.status)


def is_helper_process() -> bool:
    """Whether this is a fork or a pool's worker, as opposed to a program in its own right."""
    if _listener not in (0, os.getpid()):
        return True
    return any(word.startswith(POOL_ARGUMENTS) for word in sys.orig_argv)


def script_place() -> str:
    """The file and line of the user's code that led here."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in LIBRARY_MODULES:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "the command"


def _child_gave_up(number: int, frame: FrameType | None) -> None:
    _exit(GpuUnavailable.status)


def _exit(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    if multiprocessing := sys.modules.get("multiprocessing"):
        parent = multiprocessing.parent_process()
        with contextlib.suppress(OSError):
            if parent and status == GpuUnavailable.status:
                os.kill(parent.pid, GIVE_UP_SIGNAL)
        for child in multiprocessing.active_children():
            child.kill()
    os._exit(status)
