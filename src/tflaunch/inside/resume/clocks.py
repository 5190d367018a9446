"""Telling a reading of a clock, which belongs to one process, from a number that training depends on."""

from __future__ import annotations

import time

MONTH_S = 30 * 86400
# More than a script takes to get to its first fit.
_BEFORE_IMPORT_S = 3600
_IMPORTED = time.monotonic()


def is_reading(value: object) -> bool:
    if not isinstance(value, (int, float)):
        return False
    now = time.time()
    if any(abs(value - now * unit) < MONTH_S * unit for unit in (1, 1e3, 1e9)):
        return True
    # The monotonic clock may show a small number, but hardly a round one.
    return max(_IMPORTED - _BEFORE_IMPORT_S, _IMPORTED / 2) <= value <= time.monotonic() and value != round(value, 6)
