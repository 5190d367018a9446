"""Keeping TensorFlow's harmless start-up lines off the screen. Warnings still show, and a user's own level stands."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

from tflaunch.inside.compat import tensorflow as compat
from tflaunch.inside.compat.protocols import Context
from tflaunch.inside.job import Job
from tflaunch.inside.patches import Feature, Patch
from tflaunch.protocol.handoff import Handoff

LEVEL_VARIABLE = "TF_CPP_MIN_LOG_LEVEL"
WARNINGS_AND_WORSE = "1"


class _Search:
    is_done = False


@contextlib.contextmanager
def without_information_lines(plan: Handoff) -> Iterator[None]:
    """Around TensorFlow's import, which reads the level once."""
    if LEVEL_VARIABLE not in os.environ and not plan.log_placement:
        os.putenv(LEVEL_VARIABLE, WARNINGS_AND_WORSE)
    try:
        yield
    finally:
        if LEVEL_VARIABLE not in os.environ:
            os.unsetenv(LEVEL_VARIABLE)


def _search_quietly(job: Job, list_devices: Callable[[Context], None], context: Context) -> None:
    """In a job that has no GPU, TensorFlow logs not finding one as an error."""
    search = job.state(_Search)
    with contextlib.ExitStack() as stack:
        # Another thread would lose what it writes meanwhile.
        if not search.is_done and LEVEL_VARIABLE not in os.environ and threading.active_count() == 1:
            with contextlib.suppress(OSError):  # Standard error may be closed.
                kept = os.dup(2)
                stack.callback(os.close, kept)
                stack.callback(os.dup2, kept, 2)
                os.dup2(stack.enter_context(open(os.devnull, "wb")).fileno(), 2)
        search.is_done = True
        list_devices(context)


NO_GPU_ERROR = Feature(
    "hiding TensorFlow's error that there is no GPU",
    lambda plan: not plan.uuids and not compat.LIST_PHYSICAL_DEVICES.probe(called=False),
    (Patch(compat.LIST_PHYSICAL_DEVICES, _search_quietly),),
)
