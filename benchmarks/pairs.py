"""Measuring two things in turn, so that whatever else the machine is doing falls on both."""

import math
import statistics
import subprocess
import time


def spread(values, digits):
    low, middle, high = (f"{value:.{digits}f}" for value in (min(values), statistics.median(values), max(values)))
    return f"{middle} ({low} to {high}, n={len(values)})"


def compare(title, reach, ours, theirs, pairs, unit="s"):
    """Call each side `pairs` times, swapping which goes first, and print the ratios of what they return."""
    measured = []
    for pair in range(pairs):
        order = -1 if pair % 2 else 1
        measured.append([side() for side in (ours, theirs)[::order]][::order])
    report(title, reach, measured, unit)


def report(title, reach, measured, unit):
    ratios = [ours / theirs for ours, theirs in measured]
    lower, median, upper = statistics.quantiles(ratios, n=4, method="inclusive")
    verdict = "" if reach is None else f"; at most {reach}: {judge(ratios, reach)}"
    print(f"{title}: {median:.3f} (middle half {lower:.3f} to {upper:.3f}, n={len(ratios)}){verdict}")
    ours, theirs = (statistics.median(side) for side in zip(*measured, strict=True))
    print(f"  {ours:.3f} {unit} and {theirs:.3f} {unit}", flush=True)


def judge(ratios, reach):
    """A sign test at 95%. With fewer than five pairs, all must lie on one side of the goal."""
    count, over = len(ratios), sum(ratio > reach for ratio in ratios)
    fewer = min(over, count - over)
    if fewer and sum(math.comb(count, k) for k in range(fewer + 1)) / 2**count > 0.05:
        return "NOT RESOLVED"
    return "met" if over == fewer else "MISSED"


def timed(machine, *command):
    """A side that runs a command from start to exit. It is run once now, to warm the file cache."""

    def seconds():
        start = time.perf_counter()
        # With a timeout, subprocess polls, and the pauses would be counted.
        subprocess.run(command, cwd=machine.dir, env=machine.env, capture_output=True, check=True)
        return time.perf_counter() - start

    seconds()
    return seconds
