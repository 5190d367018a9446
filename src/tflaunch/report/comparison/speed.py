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
# The median of fewer is at the mercy of one save.
LEAST_STEADY_EPOCHS = 3


def is_too_short(fit: FitRecord) -> bool:
    """Asked of the new run alone, so that a short fit that has become a long one is judged."""
    return bool(fit.speeds) and fit.steady_steps / statistics.median(fit.speeds) < LEAST_STEADY_S


def epoch_speeds(old: FitRecord, new: FitRecord) -> tuple[list[float], list[float]]:
    """Epochs a second: timed whole where there are enough, and else by their steps if those cannot be compared."""
    # The first is traced and compiled.
    olds, news = ([1 / epoch.seconds for epoch in fit.epochs[1:] if epoch.seconds] for fit in (old, new))
    if min(len(olds), len(news)) >= LEAST_STEADY_EPOCHS:
        return olds, news
    if not differ_in_steps(old, new):
        return [], []
    olds, news = ([each / (fit.steps_per_epoch or 1) for each in fit.known_speeds] for fit in (old, new))
    return olds, news


def differ_in_steps(old: FitRecord, new: FitRecord) -> bool:
    """With another batch size, a step is other work."""
    return bool(old.steps_per_epoch and new.steps_per_epoch and old.steps_per_epoch != new.steps_per_epoch)


def room_for_noise(old: Sequence[float], new: Sequence[float]) -> float:
    """The share by which the two medians could differ by chance."""
    return min(_uncertainty(old) + _uncertainty(new), MOST_FOR_NOISE)


def _uncertainty(speeds: Sequence[float]) -> float:
    """Half of the median's 95% interval, as the notch of a box plot gives it."""
    if len(speeds) < 4:
        return math.inf
    lower, median, upper = statistics.quantiles(speeds, n=4)
    return 1.57 * (upper - lower) / math.sqrt(len(speeds)) / median
