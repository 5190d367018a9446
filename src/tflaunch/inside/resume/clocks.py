"""Telling a reading of a clock, which belongs to one process, from a number that training depends on."""

from __future__ import annotations

import time

MONTH_S = 30 * 86400
# More than a script takes to get to its first fit.
_BEFORE_IMPORT_S = 3600
_IMPORTED = time.monotonic()
MONOTONIC_CLOCKS = frozenset(("monotonic", "perf_counter", "default_timer"))


def is_reading(value: object) -> bool:
    return is_recent(value) or may_be_monotonic(value)


def is_recent(value: object) -> bool:
    """Whether this is about the present time, in one of the usual units."""
    now = time.time()
    return isinstance(value, (int, float)) and any(abs(value - now * unit) < MONTH_S * unit for unit in (1, 1e3, 1e9))


def is_of_this_process(value: object) -> bool:
    """Whether `time.time()` has given this since the script began."""
    age = time.monotonic() - _IMPORTED + _BEFORE_IMPORT_S
    return isinstance(value, float) and not value.is_integer() and 0 <= time.time() - value <= age


def may_be_monotonic(value: object) -> bool:
    """Only a guess: that clock may show a small number, though hardly a round one."""
    earliest = max(_IMPORTED - _BEFORE_IMPORT_S, _IMPORTED / 2)
    return isinstance(value, float) and earliest <= value <= time.monotonic() and value != round(value, 6)
