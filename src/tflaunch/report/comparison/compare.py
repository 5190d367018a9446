"""The verdict on a run, from its figures."""

from __future__ import annotations

from tflaunch.protocol.errors import Regression, SpecError
from tflaunch.protocol.messages import listed
from tflaunch.report.comparison.differences import differences_of
from tflaunch.report.comparison.figures import figures_of
from tflaunch.report.comparison.model import REGRESSIONS, Comparison, Figure
from tflaunch.report.comparison.text import in_words
from tflaunch.report.model import RunRecord
from tflaunch.report.summary import outcome
from tflaunch.spec.report import Tolerance

NO_BASELINE = "there is no baseline yet"


def compare(old: RunRecord, new: RunRecord, tolerance: Tolerance) -> Comparison:
    figures = tuple(
        figure
        for figure in figures_of(old, new, tolerance)
        if figure.kind == "fit" or figure.old is not None or figure.new is not None
    )
    regressions = [in_words(figure) for figure in figures if figure.verdict in REGRESSIONS]
    if new.has_diverged and not any(figure.verdict == "not finite" for figure in figures):
        regressions.insert(0, new.diverged or "a loss is not finite")
    if not new.job_succeeded:
        regressions = [f"the new run did not succeed: {outcome(new)}"]
    obstacles = _obstacles(old, figures)
    status = Regression.status if regressions else SpecError.status if obstacles else 0
    return Comparison(status, (*regressions, *obstacles), figures, differences_of(old, new))


def why_no_baseline(record: RunRecord) -> str | None:
    if not record.job_succeeded:
        return f"its run did not succeed: {outcome(record)}"
    if record.has_diverged:
        return "a loss of its run is not finite"
    if not (record.fits or record.tests or any(gpu.peak_memory_mib for gpu in record.gpus)):
        return "it has nothing to compare: no Keras fit, and no use of a GPU"
    return None


def _obstacles(old: RunRecord, figures: tuple[Figure, ...]) -> list[str]:
    if cause := why_no_baseline(old):
        return [f"the old record is no baseline, as {cause}"]
    if unclear := dict.fromkeys(figure.name for figure in figures if figure.verdict == "unclear"):
        keys = "higher_is_better, lower_is_better or ignore"
        return [f"which way is better for {listed(unclear)}? List each under report.tolerance's {keys}"]
    # Every run has its host memory, also one that did no work.
    if all(figure.verdict == "shown" for figure in figures if figure.name != "peak host memory"):
        return ["there is nothing to compare: the runs share no metric, speed or GPU memory that can be judged"]
    return []
