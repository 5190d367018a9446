"""Finding the baseline's fits, and their metrics, in another run."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from tflaunch.report.model import FitRecord, RunRecord

FITS_KEPT_BY_0_2 = 20


class Pair(NamedTuple):
    title: str
    old: FitRecord | None
    new: FitRecord | None


def paired(old: RunRecord, new: RunRecord) -> list[Pair]:
    """The fits of one test and one model's name go together, in their order."""
    # 0.2.0 named no tests and no restored epoch, and kept only the last fits.
    of_0_2 = [each for each in (old, new) if each.versions.get("tflaunch", "").startswith("0.2.")]
    first = -FITS_KEPT_BY_0_2 if any(len(each.fits) == FITS_KEPT_BY_0_2 for each in of_0_2) else 0
    olds, news = (_by_title(each.fits[first:], as_in_0_2=bool(of_0_2)) for each in (old, new))
    olds |= {title: _named_alike(fit, news[title]) for title, fit in olds.items() if title in news}
    return [Pair(title, olds.get(title), news.get(title)) for title in olds | news]


def _by_title(fits: tuple[FitRecord, ...], as_in_0_2: bool) -> dict[str, FitRecord]:
    seen: Counter[str] = Counter()
    titled = {}
    for fit in fits:
        title = (_unnumbered(fit.model) or "fit") + (f" in {fit.test}" if fit.test and not as_in_0_2 else "")
        seen[title] += 1
        titled[title + (f", fit {seen[title]}" if seen[title] > 1 else "")] = (
            replace(fit, restored_epoch=None) if as_in_0_2 else fit
        )
    return titled


def _named_alike(old: FitRecord, new: FitRecord) -> FitRecord:
    """Keras calls a process's second AUC auc_1, so in a test that name depends on the tests before it."""
    if not new.test:
        return old
    gone, added = (
        [name for name in a.final_metrics if name not in b.final_metrics] for a, b in ((old, new), (new, old))
    )
    names = {was: now for was, now in zip(gone, added, strict=False) if _unnumbered(was) == _unnumbered(now)}
    epochs = (replace(each, metrics={names.get(k, k): v for k, v in each.metrics.items()}) for each in old.epochs)
    return replace(old, epochs=tuple(epochs))


def _unnumbered(name: str) -> str:
    return re.sub(r"_\d+$", "", name)
