"""A sweep's results: as a table, as CSV and as JSON."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from tflaunch.protocol.messages import duration
from tflaunch.report.model import Metrics
from tflaunch.report.summary import number

State = Literal["succeeded", "failed", "stopped", "running", "not started"]
OWN_COLUMNS = ("trial", "state", "status", "seconds", "outdated", "epoch")
OUTDATED = "ran, in whole or in part, before a change to the code, command or spec"


class Result(Struct, frozen=True, kw_only=True):
    """An entry of results.json."""

    trial: int
    values: dict[str, str]
    state: State = "not started"
    status: int | None = None
    seconds: float = 0.0
    # How far its last fit got, or the epoch whose weights that restored; and that epoch's metrics.
    epoch: int | None = None
    metrics: Metrics = {}
    outdated: bool = False
    # A loss of one of its fits was not finite.
    diverged: bool = False


def tally(results: Sequence[Result]) -> str:
    counts = Counter(result.state for result in results)
    return ", ".join(f"{count} {state}" for state, count in sorted(counts.items(), key=lambda item: -item[1]))


def metric_names(results: Sequence[Result]) -> list[str]:
    names = dict.fromkeys(name for result in results for name in result.metrics)
    return sorted(names, key=lambda name: name.removeprefix("val_") != "loss")


def headings(results: Sequence[Result], own: Sequence[str]) -> list[str]:
    """A sweep over `loss` also has a metric of that name, and each needs a column."""
    values = [f"value:{name}" if name in own else name for name in results[0].values]
    metrics = [f"metric:{name}" if name in (*own, *values) else name for name in metric_names(results)]
    return [own[0], *values, *own[1:], *metrics]


def table(results: Sequence[Result]) -> tuple[list[str], list[list[str]]]:
    """The headings and the rows, for a person."""
    names = metric_names(results)
    rows = [
        [
            str(result.trial),
            *result.values.values(),
            result.state
            + (f" ({result.status})" if result.state == "failed" else "")
            + (", loss not finite" if result.diverged else "")
            + (" *" if result.outdated else ""),
            duration(result.seconds) if result.seconds else "",
            *([str(result.epoch or "")] if names else []),
            *(number(result.metrics[name]) if name in result.metrics else "" for name in names),
        ]
        for result in results
    ]
    return headings(results, ("trial", "state", "time", *(["epoch"] if names else []))), rows


def as_csv(results: Sequence[Result]) -> str:
    text, names = io.StringIO(), metric_names(results)
    writer = csv.writer(text)
    writer.writerow(map(_as_text, headings(results, OWN_COLUMNS)))
    for each in results:
        metrics = ["nan" if (value := each.metrics.get(name, "")) is None else value for name in names]
        own = each.state, each.status, each.seconds, str(each.outdated).lower(), each.epoch
        writer.writerow([each.trial, *map(_as_text, each.values.values()), *own, *metrics])
    return text.getvalue()


def _as_text(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    is_number = re.fullmatch(r"[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) and not is_number else cell
