"""A comparison for a person: the same rows on the console, in GitHub's step summary and on the page."""

from __future__ import annotations

import math
from typing import NamedTuple

from tflaunch.protocol.messages import counted
from tflaunch.report.comparison.model import REGRESSIONS, Comparison, Figure
from tflaunch.report.summary import markdown_table, markdown_text
from tflaunch.report.table import text_table

MOST_ROWS = 60
FORMATS = {"input wait": "{:.0%}", "memory": "{:,.0f} MiB", "speed": "{:.4g}"}


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[str]]


def in_words(figure: Figure) -> str:
    if figure.verdict == "missing":
        return f"{figure.subject}: the baseline's {figure.name} is missing"
    if figure.verdict == "not finite":
        return f"{figure.subject}: {figure.name} is not finite"
    old, new = _value(figure, figure.old), _value(figure, figure.new)
    return f"{figure.subject}: {figure.name} went from {old} to {new}" + (f" ({_change(figure)})" if figure.old else "")


def passed(comparison: Comparison) -> str:
    kinds = {figure.kind for figure in comparison.figures if figure.verdict != "shown"}
    names = {"metric": "metrics", "speed": "speed", "memory": "memory"}
    judged, others = ([name for kind, name in names.items() if (kind in kinds) == wanted] for wanted in (True, False))
    return f"no regression in {', '.join(judged)}" + (f"; not judged: {', '.join(others)}" if others else "")


def tables(comparison: Comparison) -> list[Table]:
    figures = comparison.figures
    if len(figures) > MOST_ROWS:
        notable = [figure for figure in figures if figure.verdict not in ("within", "shown")]
        figures = tuple(sorted(notable, key=lambda figure: figure.verdict == "better")[:MOST_ROWS])
    rows = [
        [
            "" if index and figure.subject == figures[index - 1].subject else figure.subject,
            figure.name,
            _value(figure, figure.old),
            _value(figure, figure.new),
            _change(figure),
            _remark(figure),
        ]
        for index, figure in enumerate(figures)
    ]
    if left_out := len(comparison.figures) - len(figures):
        rows.append([f"and {counted(left_out, 'more figure')}", "", "", "", "", ""])
    made = [Table(["Of", "Figure", "Baseline", "New", "Change", "Verdict"], rows)]
    if others := [[each.name, each.old or "-", each.new or "-"] for each in comparison.differences]:
        made.append(Table(["Also differs", "Baseline", "New"], others))
    return made


def as_text(comparison: Comparison) -> str:
    return "\n\n".join(text_table(*table) for table in tables(comparison))


def as_markdown(comparison: Comparison) -> str:
    verdict = [f"- {markdown_text(problem)}" for problem in comparison.problems[:MOST_ROWS]] or [passed(comparison)]
    blocks = ["### tflaunch: beside the baseline", "\n".join(verdict)]
    return "\n" + "\n\n".join([*blocks, *(markdown_table(*table) for table in tables(comparison))]) + "\n"


def _value(figure: Figure, value: float | None) -> str:
    return "-" if value is None else FORMATS.get(figure.kind, "{:.5g}").format(value)


def _change(figure: Figure) -> str:
    if not figure.old or figure.new is None or math.isnan(figure.old + figure.new) or figure.kind == "input wait":
        return ""
    return "" if figure.new == figure.old else f"{(figure.new - figure.old) / abs(figure.old):+.1%}"


def _remark(figure: Figure) -> str:
    if figure.verdict in REGRESSIONS:
        return figure.verdict.upper()
    if figure.verdict == "shown":
        return f"not judged: {figure.note}" if figure.note else ""
    return "ok" if figure.verdict == "within" else figure.verdict
