"""`report.baseline`: reading it before the job starts, and the verdict once the job has succeeded."""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from tflaunch.protocol.errors import Regression, SpecError, TflaunchError
from tflaunch.protocol.files import expand_path
from tflaunch.protocol.handoff import CI_VARIABLE
from tflaunch.protocol.messages import listed, say
from tflaunch.report.comparison.compare import NO_BASELINE, why_no_baseline
from tflaunch.report.comparison.model import Comparison
from tflaunch.report.comparison.text import as_text, passed
from tflaunch.report.files import RECORD_FIX, add_step_summary, read_named_record
from tflaunch.report.model import RunRecord
from tflaunch.report.summary import markdown_text
from tflaunch.spec.load import LoadedSpec

MOST_PROBLEMS = 10


def read_baseline(loaded: LoadedSpec, environ: Mapping[str, str]) -> RunRecord | None:
    """A CI job goes on without the file, and fails at its end: only the runner can make a fair first baseline."""
    report = loaded.spec.report
    if not report.baseline:
        return None
    path, where = expand_path(report.baseline), f"{loaded.where('report.baseline')}: {report.baseline}"
    own = os.path.realpath(expand_path(report.dir)) if report.dir else None
    if own and os.path.realpath(path) in (own, os.path.join(own, "run.json")):
        raise SpecError(f"{where}: this run's record would replace its own baseline", "name a copy of that file")
    if environ.get(CI_VARIABLE) and not os.path.lexists(path):
        return None
    record = read_named_record(path, where, RunRecord)
    if cause := why_no_baseline(record):
        raise SpecError(f"{where} is no baseline, as {cause}", RECORD_FIX)
    return record


def conclude(
    loaded: LoadedSpec, run: RunRecord | None, comparison: Comparison | None, environ: Mapping[str, str], *, quiet: bool
) -> None:
    """Show the comparison, and raise unless it passed. There is none without the baseline's file."""
    report = loaded.spec.report
    assert report.baseline and report.dir
    if not run:
        raise TflaunchError(
            f"the run was stopped or could not be recorded, so it is not compared with {report.baseline}"
        )
    if cause := why_no_baseline(run):
        accept = f"change the job; this run cannot be a baseline, as {cause}"
    elif comparison and (names := [each.name for each in comparison.figures if each.verdict == "not finite"]):
        accept = (
            f"change the job or, if that is meant, list {listed(dict.fromkeys(names))} under report.tolerance.ignore"
        )
    else:
        accept = f"to accept this run as the baseline: {accept_command(report.dir, report.baseline, environ)}"
    if not comparison or comparison.status:
        with contextlib.suppress(OSError):
            add_step_summary(f"\nFix: {markdown_text(accept)}\n", environ)
    if not comparison:
        raise SpecError(f"{NO_BASELINE} in {report.baseline}", accept)
    if comparison.status or not quiet:
        say(f"beside {report.baseline}:\n{as_text(comparison)}")
    if error := error_of(comparison, report.baseline, accept):
        raise error
    if not quiet:
        say(passed(comparison))


def error_of(comparison: Comparison, baseline: str, fix: str = "") -> TflaunchError | None:
    problems = listed((f"\n  {each}" for each in comparison.problems), MOST_PROBLEMS, separator="")
    if comparison.status == Regression.status:
        return Regression(f"this run is worse than {baseline}:{problems}", fix)
    return SpecError(f"this run cannot be judged by {baseline}:{problems}", fix) if comparison.status else None


def accept_command(folder: str, baseline: str, environ: Mapping[str, str]) -> str:
    record, target = Path(folder, "run.json"), shlex.quote(baseline)
    if environ.get(CI_VARIABLE) == "github":
        artifact = shlex.join([environ.get("GITHUB_RUN_ID", ""), "--name", f"{environ.get('GITHUB_JOB')}-record"])
        return f'd=$(mktemp -d) && gh run download {artifact} --dir "$d" && cp "$d/run.json" {target}'
    if environ.get(CI_VARIABLE) == "gitlab":
        address = f"projects/{environ.get('CI_PROJECT_ID')}/jobs/{environ.get('CI_JOB_ID')}/artifacts/{record}"
        return f'd=$(mktemp -d) && glab api {shlex.quote(address)} > "$d/run.json" && cp "$d/run.json" {target}'
    return shlex.join(["cp", os.path.expanduser(record), os.path.expanduser(baseline)])
