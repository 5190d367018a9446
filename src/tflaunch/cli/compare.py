from __future__ import annotations

import os
from pathlib import Path

import click

from tflaunch.cli.options import print_json, spec_options
from tflaunch.launch.current import load_current
from tflaunch.protocol.errors import TflaunchError
from tflaunch.report.comparison.baseline import error_of
from tflaunch.report.comparison.compare import compare
from tflaunch.report.comparison.text import as_markdown, as_text, passed
from tflaunch.report.files import add_step_summary, read_named_record
from tflaunch.report.model import RunRecord
from tflaunch.report.page import html_page
from tflaunch.spec.load import SpecOptions


@click.command("compare")
@spec_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--page", metavar="FILE", help="Write NEW's report page here, with the curves of both runs.")
@click.argument("old")
@click.argument("new")
def command(options: SpecOptions, as_json: bool, page: str | None, old: str, new: str) -> int:
    """Show two runs side by side, and exit with 65 if NEW is worse than report.tolerance allows.

    Each is a run.json, or the folder that holds one.
    """
    tolerance = load_current(options).spec.report.tolerance
    before, after = (read_named_record(path, path, RunRecord) for path in (old, new))
    comparison = compare(before, after, tolerance)
    if as_json:
        print_json(comparison)
    else:
        click.echo(as_text(comparison) + ("" if comparison.status else f"\n\n{passed(comparison)}"))
    try:
        add_step_summary(as_markdown(comparison), os.environ)
        if page:
            Path(page).write_text(html_page(after, before, comparison), encoding="utf-8")
    except OSError as error:
        raise TflaunchError(f"cannot write {error.filename}: {error.strerror}") from None
    if failure := error_of(comparison, old):
        raise failure
    return 0
