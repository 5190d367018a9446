"""Telling a slower fit from a noisy one."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from tflaunch.report.model import FitRecord

# A shorter time says more about the machine than about the code.
LEAST_STEADY_S = 0.5
# With the default tolerance of 25%, a fit that is half as fast fails however noisy it is.
MOST_FOR_NOISE = 0.1


def is_too_short(fit: FitRecord) -> bool:
    """Asked of the new run alone, so that a short fit that has become a long one is judged."""
    return bool(fit.speeds) and fit.steady_steps / statistics.median(fit.speeds) < LEAST_STEADY_S


def room_for_noise(old: Sequence[float], new: Sequence[float]) -> float:
    """The share by which the two medians could differ by chance."""
    return min(_uncertainty(old) + _uncertainty(new), MOST_FOR_NOISE)


def _uncertainty(speeds: Sequence[float]) -> float:
    """Half of the median's 95% interval, as the notch of a box plot gives it."""
    if len(speeds) < 4:
        return math.inf
    lower, median, upper = statistics.quantiles(speeds, n=4)
    return 1.57 * (upper - lower) / math.sqrt(len(speeds)) / median
