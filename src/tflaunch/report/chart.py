"""A figure over time, as inline SVG."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tflaunch.protocol.messages import duration

WIDTH, HEIGHT = 460, 170
LEFT, RIGHT, TOP, BOTTOM = 52, 440, 12, 144
TIME_STEPS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 43200, 86400)
MOST_TICKS = 5


def chart(series: Sequence[tuple[float, float | None]], seconds: float, least_top: float, limit: int | None) -> str:
    """An area chart with gaps where the value is unknown, and a dashed line at `limit`."""
    known = [value for _, value in series if value is not None]
    if not known:
        return '<p class="empty">The driver does not report this.</p>'
    step = _round_step(max(*known, least_top, limit or 0) / 4)
    top = step * math.ceil(max(*known, least_top, limit or 0) / step)
    span = max(seconds, series[-1][0], TIME_STEPS[0])

    def x(at: float) -> str:
        return f"{LEFT + (RIGHT - LEFT) * at / span:.1f}"

    def y(value: float) -> str:
        return f"{BOTTOM - (BOTTOM - TOP) * value / top:.1f}"

    parts = []
    for value in range(0, top + 1, step):
        parts.append(f'<path class="grid" d="M{LEFT} {y(value)}H{RIGHT}"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y(value)}" dy="4" text-anchor="end">{value:,}</text>')
    tick = next(
        (each for each in TIME_STEPS if span / each <= MOST_TICKS), 86400 * math.ceil(span / 86400 / MOST_TICKS)
    )
    for at in (tick * count for count in range(int(span / tick) + 1)):
        parts.append(f'<text x="{x(at)}" y="{BOTTOM + 18}" text-anchor="middle">{duration(at)}</text>')
    for is_known, run in itertools.groupby(series, key=lambda point: point[1] is not None):
        if is_known:
            corners = [(x(at), y(value or 0)) for at, value in run]
            line = "M" + "L".join(map(" ".join, corners))
            parts.append(f'<path class="area" d="{line}V{BOTTOM}H{corners[0][0]}Z"/><path class="line" d="{line}h0"/>')
    if limit:
        parts.append(f'<path class="limit" d="M{LEFT} {y(limit)}H{RIGHT}"/>')
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="peak {max(known):g}">{"".join(parts)}</svg>'


def _round_step(least: float) -> int:
    scale = 10 ** max(0, math.floor(math.log10(least)))
    return next(int(factor * scale) for factor in (1, 2, 2.5, 5, 10) if int(factor * scale) >= least)
