"""Finding the baseline's fits, and their metrics, in another run."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from typing import NamedTuple

from tflaunch.report.model import FitRecord, RunRecord

FITS_KEPT_BY_0_2 = 20


class Pair(NamedTuple):
    title: str
    old: FitRecord | None
    new: FitRecord | None


def paired(old: RunRecord, new: RunRecord) -> list[Pair]:
    """The fits of one test and one model's name go together, in their order."""
    is_cut = any(each.versions.get("tflaunch", "").startswith("0.2.") for each in (old, new))
    olds, news = (_by_title(each.fits[-FITS_KEPT_BY_0_2:] if is_cut else each.fits, is_cut) for each in (old, new))
    return [Pair(title, olds.get(title), news.get(title)) for title in olds | news]


def _by_title(fits: tuple[FitRecord, ...], without_tests: bool) -> dict[str, FitRecord]:
    seen: Counter[str] = Counter()
    titled = {}
    for fit in fits:
        title = (_unnumbered(fit.model) or "fit") + (f" in {fit.test}" if fit.test and not without_tests else "")
        seen[title] += 1
        titled[title + (f", fit {seen[title]}" if seen[title] > 1 else "")] = fit
    return titled


def metric_names(fit: FitRecord) -> dict[str, str]:
    """From a name that is the same in every run to the one in this fit. Keras calls a process's second AUC auc_1."""
    alike = defaultdict(list)
    for name in dict.fromkeys(name for epoch in fit.epochs for name in epoch.metrics):
        alike[_unnumbered(name)].append(name)
    return {stem if len(names) == 1 else name: name for stem, names in alike.items() for name in names}


def final_metrics(fit: FitRecord) -> dict[str, float]:
    last = {name: value for epoch in fit.epochs for name, value in epoch.metrics.items()}
    return {name: math.nan if (value := last[own]) is None else value for name, own in metric_names(fit).items()}


def _unnumbered(name: str) -> str:
    return re.sub(r"_\d+$", "", name)
