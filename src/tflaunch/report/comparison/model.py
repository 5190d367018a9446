"""What `compare --json` prints."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

Kind = Literal["fit", "metric", "speed", "input wait", "memory", "count"]
# `shown` is a figure that is not judged, and `unclear` a metric that changed in a way that could be better or worse.
Verdict = Literal["within", "better", "shown", "worse", "not finite", "missing", "unclear"]
REGRESSIONS = ("worse", "not finite", "missing")


class Figure(Struct, frozen=True):
    # A fit, a test, or the run.
    subject: str
    name: str
    kind: Kind
    # None is not known and NaN is not finite. JSON has null for both.
    old: float | None
    new: float | None
    verdict: Verdict
    note: str = ""


class Difference(Struct, frozen=True):
    name: str
    old: str | None
    new: str | None


class Comparison(Struct, frozen=True):
    status: int
    # Why the status is not 0.
    problems: tuple[str, ...]
    figures: tuple[Figure, ...]
    differences: tuple[Difference, ...]
