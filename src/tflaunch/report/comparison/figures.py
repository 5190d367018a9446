"""Each figure of two runs, and whether the second is worse than the tolerance allows."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from tflaunch.report.comparison import speed
from tflaunch.report.comparison.direction import direction_of
from tflaunch.report.comparison.fits import paired
from tflaunch.report.comparison.model import Figure, Verdict
from tflaunch.report.model import FitRecord, RunRecord
from tflaunch.spec.kinds import Percent
from tflaunch.spec.report import Tolerance

# Smaller changes are rounding, or the allocator's granularity.
LEAST_METRIC_CHANGE = 1e-6
LEAST_MEMORY_CHANGE_MIB = 32
RUN = "the run"
TOO_SHORT = "too short to time"


def figures_of(old: RunRecord, new: RunRecord, tolerance: Tolerance) -> Iterator[Figure]:
    unlike = _other_hardware(old, new)
    for title, before, after in paired(old, new):
        if not (before and after):
            note = "not in the new run" if before else "not in the baseline"
            yield Figure(title, "fit", "fit", None, None, "missing" if before else "shown", note)
        if after:
            yield from _metrics(title, before, after, tolerance)
        if before and after:
            yield from _speeds(title, before, after, tolerance.speed, unlike)
            yield Figure(title, "waiting for input", "input wait", before.input_wait, after.input_wait, "shown")
            yield Figure(title, "epochs", "count", before.last_epoch, after.last_epoch, "shown")
            if not after.test:  # There, the peak so far depends on the tests before it.
                yield _memory(title, "peak GPU memory", before.peak_mib, after.peak_mib, tolerance.memory, unlike)
    olds, news = ({test.name: test.peak_mib for test in each.tests} for each in (old, new))
    for test in olds | news:
        why_not = unlike or ("" if test in olds else "not in the baseline")
        figure = _memory(test, "peak GPU memory", olds.get(test), news.get(test), tolerance.memory, why_not)
        # A test that is renamed or skipped would leave the comparison unseen.
        is_missed = test not in news and olds[test] > LEAST_MEMORY_CHANGE_MIB and not unlike
        yield replace(figure, verdict="missing") if is_missed and isinstance(tolerance.memory, Percent) else figure
    yield from _whole_run(old, new, tolerance.memory, unlike)


def _other_hardware(old: RunRecord, new: RunRecord) -> str:
    if {gpu.name for gpu in old.gpus} != {gpu.name for gpu in new.gpus}:
        return "another model of GPU"
    return "another model of CPU" if not new.gpus and old.cpu and new.cpu and old.cpu != new.cpu else ""


def _metrics(title: str, before: FitRecord | None, after: FitRecord, tolerance: Tolerance) -> Iterator[Figure]:
    olds, news = _with_nans(before) if before else {}, _with_nans(after)
    for name in sorted(olds | news, key=lambda name: name.removeprefix("val_") != "loss"):
        old, new = olds.get(name), news.get(name)
        # A test that passes may have made a NaN on purpose.
        is_meant = after.test and old is not None and new is not None and math.isnan(old) and math.isnan(new)
        yield Figure(title, name, "metric", old, new, "shown" if is_meant else _of_metric(name, old, new, tolerance))


def _with_nans(fit: FitRecord) -> dict[str, float]:
    return {name: math.nan if value is None else value for name, value in fit.final_metrics.items()}


def _of_metric(name: str, old: float | None, new: float | None, tolerance: Tolerance) -> Verdict:
    direction = direction_of(name, tolerance)
    if direction == "ignore":
        return "shown"
    if new is None:
        return "missing"
    if math.isnan(new):
        return "not finite"
    if old is None or math.isnan(old) or not isinstance(tolerance.metrics, Percent):
        return "shown"
    allowed = max(abs(old) * tolerance.metrics.value / 100, LEAST_METRIC_CHANGE)
    verdict = _verdict(old - new if direction == "higher" else new - old, allowed)
    return verdict if direction or verdict == "within" else "unclear"


def _speeds(title: str, before: FitRecord, after: FitRecord, tolerance: Percent | str, unlike: str) -> Iterator[Figure]:
    few_steps = speed.is_too_short(after)
    why_not = unlike or (TOO_SHORT if few_steps else "")
    changed = f"an epoch has {after.steps_per_epoch} steps, not {before.steps_per_epoch}"
    of_steps = changed if speed.differ_in_steps(before, after) else why_not
    yield _speed(title, "steps a second", before.known_speeds, after.known_speeds, tolerance, of_steps)
    olds, news = speed.epoch_speeds(before, after)
    if olds and news:
        old_s, new_s = 1 / statistics.median(olds), 1 / statistics.median(news)
        of_epochs = unlike if new_s * len(after.epochs[1:]) >= speed.LEAST_STEADY_S else why_not
        yield replace(_speed(title, "seconds an epoch", olds, news, tolerance, of_epochs), old=old_s, new=new_s)


def _speed(
    title: str, name: str, olds: Sequence[float], news: Sequence[float], tolerance: Percent | str, why_not: str
) -> Figure:
    old, new = (statistics.median(each) if each else None for each in (olds, news))
    if why_not or not (old and new and isinstance(tolerance, Percent)):
        return Figure(title, name, "speed", old, new, "shown", why_not or ("" if old and new else TOO_SHORT))
    allowed = tolerance.value / 100 + speed.room_for_noise(olds, news)
    return Figure(title, name, "speed", old, new, _verdict(old - new, old * allowed))


def _memory(
    subject: str, name: str, old: float | None, new: float | None, tolerance: Percent | str, why_not: str
) -> Figure:
    if why_not or old is None or new is None or not isinstance(tolerance, Percent):
        return Figure(subject, name, "memory", old, new, "shown", why_not)
    allowed = max(old * tolerance.value / 100, LEAST_MEMORY_CHANGE_MIB)
    return Figure(subject, name, "memory", old, new, _verdict(new - old, allowed))


def _whole_run(old: RunRecord, new: RunRecord, tolerance: Percent | str, unlike: str) -> Iterator[Figure]:
    both = (old, new)
    why_not = unlike or ("depends on the tests' order" if any(each.has_tests for each in both) else "")
    # The allocator grows in large steps, so a fit's own peak is the better judge.
    has_finer = all(each.fits and each.fits[-1].peak_mib is not None for each in both)
    yield _memory(RUN, "GPU memory taken", _taken_mib(old), _taken_mib(new), "any" if has_finer else tolerance, why_not)
    yield _memory(RUN, "peak host memory", old.peak_host_memory_mib, new.peak_host_memory_mib, tolerance, why_not)
    yield Figure(RUN, "seconds", "count", old.seconds, new.seconds, "shown")


def _taken_mib(record: RunRecord) -> int | None:
    """The highest peak of those in which no other job can have a part."""
    spec = record.spec.get("gpus")
    is_exclusive = isinstance(spec, dict) and spec.get("exclusive")
    own = [gpu for gpu in record.gpus if is_exclusive or gpu.peak_measured_by == "process"]
    return max((gpu.peak_memory_mib for gpu in own if gpu.peak_memory_mib), default=None)


def _verdict(worsening: float, allowed: float) -> Verdict:
    return "worse" if worsening > allowed else "better" if -worsening > allowed else "within"
