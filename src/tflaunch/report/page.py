"""report.html: one file, with no script and no address in it."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

import yaml

from tflaunch.report.chart import chart
from tflaunch.report.comparison.fits import paired
from tflaunch.report.comparison.model import Comparison
from tflaunch.report.comparison.text import MOST_ROWS, Table, passed, tables
from tflaunch.report.curves import Curve, figure
from tflaunch.report.model import FitRecord, GpuRecord, MeasuredTest, RunRecord
from tflaunch.report.summary import fit_figures, gpu_figures, mib, number, outcome, remarks, run_figures

LEAST_MEMORY_AXIS_MIB = 100
MOST_FITS = MOST_TESTS = 20


def html_page(record: RunRecord, baseline: RunRecord | None = None, comparison: Comparison | None = None) -> str:
    state = "unfinished" if record.status is None else "failed" if record.status or record.diverged else "succeeded"
    spec = yaml.safe_dump(record.spec, sort_keys=False, allow_unicode=True) if record.spec else "# every default"
    # One scale for all GPUs, so that they can be compared at a glance.
    peaks = (point.memory_mib or 0 for gpu in record.gpus for point in gpu.history)
    memory_axis = max([LEAST_MEMORY_AXIS_MIB, *peaks])
    gpus = "".join(_gpu(gpu, record.seconds, memory_axis) for gpu in record.gpus)
    olds = {id(pair.new): pair.old for pair in paired(baseline, record)} if baseline else {}
    shown = list(enumerate(record.fits, 1))[-MOST_FITS:]
    fits = "".join(_fit(fit, olds.get(id(fit)), count, len(record.fits)) for count, fit in shown)
    body = f"""<h1 class="{state}">{outcome(record)}</h1>
<pre id="command">{escape(shlex.join(record.command))}</pre>
{_figures(run_figures(record))}
{"".join(f'<p class="remark">{escape(remark)}</p>' for remark in remarks(record))}
{_comparison(comparison) if comparison else ""}{fits}{_tests(record.tests)}
{gpus or "<section><h2>No GPU</h2><p>The job ran on the CPU.</p></section>"}
<div class="pair">
<section><h2>Spec</h2><pre id="spec">{escape(spec)}</pre></section>
<section><h2>Versions</h2>{_table(record.versions | record.packages)}</section>
</div>
<section><h2>Environment</h2>{_table(record.environment)}</section>"""
    return whole_page(outcome(record), body)


def whole_page(title: str, body: str) -> str:
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>tflaunch: {title}</title>
<style>{Path(__file__).with_name("page.css").read_text()}</style>
{body}
</html>
"""


def _comparison(comparison: Comparison) -> str:
    problems = "".join(f'<p class="remark">{escape(problem)}</p>' for problem in comparison.problems[:MOST_ROWS])
    verdict = problems or f'<p class="succeeded">{passed(comparison).capitalize()}.</p>'
    return f"<section><h2>Beside the baseline</h2>{verdict}{''.join(map(_rows, tables(comparison)))}</section>"


def _tests(tests: Sequence[MeasuredTest]) -> str:
    largest = sorted(tests, key=lambda test: -test.peak_mib)[:MOST_TESTS]
    rows = [[test.name, mib(round(test.peak_mib)), mib(round(test.left_mib))] for test in largest]
    table = _rows(Table(["Test", "Peak", "Left behind"], rows))
    return f"<section><h2>The tests with the most GPU memory</h2>{table}</section>" if rows else ""


def _rows(table: Table) -> str:
    rows = ["".join(f"<th>{escape(cell)}" for cell in table.headings)]
    rows += ["".join(f"<td>{escape(cell)}" for cell in row) for row in table.rows]
    return f'<div class="trials"><table>{"".join(f"<tr>{row}" for row in rows)}</table></div>'


def _fit(fit: FitRecord, old: FitRecord | None, count: int, total: int) -> str:
    def curves(name: str, label: str, style: str) -> list[Curve]:
        before = Curve(f"baseline's {label}", f"{style} baseline", old.curve(name)) if old else None
        return [curve for curve in (before, Curve(label, style, fit.curve(name))) if curve and curve.points]

    marks = [resume.position for resume in fit.resumes]
    names = dict.fromkeys(name.removeprefix("val_") for epoch in fit.epochs for name in epoch.metrics)
    charts = [
        figure(f"{name} by epoch", curves(name, "training", "c0") + curves(f"val_{name}", "validation", "c1"), marks)
        for name in sorted(names, key=lambda name: name != "loss")
    ]
    if speeds := _speeds(fit):
        before = [Curve("baseline", "c2 baseline", _speeds(old))] if old else []
        charts.append(figure("Steps a second by epoch", [*before, Curve("", "c2", speeds)], marks, from_zero=True))
    final = {f"Final {name}": number(value) for name, value in fit.final_metrics.items()}
    return f"""<section class="fit">
<h2>{f"Fit {count} of {total}" if total > 1 else "Fit"} <small>{escape(fit.model)} {escape(fit.test or "")}</small></h2>
{_figures(fit_figures(fit) | final)}
<div class="pair">{"".join(charts)}</div>
</section>
"""


def _speeds(fit: FitRecord) -> list[tuple[int, float]]:
    return [(epoch.epoch, epoch.steps_per_second) for epoch in fit.epochs if epoch.steps_per_second]


def _gpu(gpu: GpuRecord, seconds: float, memory_axis: int) -> str:
    limit = gpu.limit_mib and gpu.limit_mib * len(gpu.devices)
    memory = chart([(point.seconds, point.memory_mib) for point in gpu.history], seconds, memory_axis, limit)
    use = chart([(point.seconds, point.utilization) for point in gpu.history], seconds, 100, None)
    caption = "Memory in use on the GPU, MiB" + (" (dashed: the job's limit)" if limit else "")
    return f"""<section class="card">
<h2>{escape(gpu.title)} {"<mark>idle</mark>" if gpu.idle else ""} <small>{escape(gpu.uuid)}</small></h2>
{_figures(gpu_figures(gpu))}
<div class="pair">
<figure class="memory"><figcaption>{caption}</figcaption>{memory}</figure>
<figure class="use"><figcaption>GPU utilization, %</figcaption>{use}</figure>
</div>
</section>
"""


def _figures(figures: Mapping[str, str]) -> str:
    items = "".join(f"<div><dt>{escape(name)}</dt><dd>{escape(value)}</dd></div>" for name, value in figures.items())
    return f"<dl>{items}</dl>"


def _table(rows: Mapping[str, str]) -> str:
    return "<table>{}</table>".format("".join(f"<tr><th>{escape(k)}<td>{escape(v)}" for k, v in rows.items()))
