"""Having a crash in a library show Python's stack."""

from __future__ import annotations

import ctypes
import faulthandler
import signal
import struct

from tflaunch.inside.job import Job

_LIBC = ctypes.CDLL(None)
# A stack_t with SS_DISABLE.
NO_STACK = struct.pack("PiN", 0, 2, 0)


def has_default_action(number: int) -> bool:
    """Asks the kernel, as Python does not know of handlers that C code has set."""
    action = ctypes.create_string_buffer(512)
    _LIBC.sigaction(number, None, action)
    return ctypes.c_void_p.from_buffer(action).value is None


def show_stack(job: Job) -> None:
    if has_default_action(signal.SIGSEGV):  # A Java runtime, for one, handles it in its normal work.
        faulthandler.enable(job.notices.stream)
        # All of Python's handlers would use the small stack that this has set up, and a few at once overflow it.
        _LIBC.sigaltstack(NO_STACK, None)
