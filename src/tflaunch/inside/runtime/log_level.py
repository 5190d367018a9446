"""Keeping TensorFlow's information lines off the screen, through its own log level. Warnings still show."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from tflaunch.protocol.handoff import Handoff

LEVEL_VARIABLE = "TF_CPP_MIN_LOG_LEVEL"
WARNINGS_AND_WORSE = "1"


@contextlib.contextmanager
def without_information_lines(plan: Handoff) -> Iterator[None]:
    """Around TensorFlow's import, which reads the level once. A level that the user has set stands."""
    if LEVEL_VARIABLE not in os.environ and not plan.log_placement:
        os.putenv(LEVEL_VARIABLE, WARNINGS_AND_WORSE)
    try:
        yield
    finally:
        if LEVEL_VARIABLE not in os.environ:
            os.unsetenv(LEVEL_VARIABLE)
