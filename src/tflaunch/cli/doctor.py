from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterable

import click

from tflaunch.cli.options import print_json, python_option, spec_options
from tflaunch.doctor.examine import ANSWER_S, DEEP_S, examine, status_of
from tflaunch.doctor.finding import Finding
from tflaunch.protocol.messages import counted
from tflaunch.spec.load import SpecOptions

COLORS = {"ok": "green", "note": "cyan", "unchecked": None, "warning": "yellow", "error": "red"}


@click.command("doctor")
@spec_options
@python_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option(
    "--deep", is_flag=True, help="Also test a convolution, an XLA function and an all-reduce on the job's GPUs."
)
@click.option(
    "--timeout",
    type=click.FloatRange(0.1, 86400),
    metavar="SECONDS",
    help=f"How long each check may take. By default {ANSWER_S:g}, and {DEEP_S:g} for all of --deep.",
)
def command(options: SpecOptions, python: str | None, as_json: bool, deep: bool, timeout: float | None) -> int:
    """Say why TensorFlow can't use the GPUs, and how to fix it."""
    if as_json:
        findings = list(examine(options, deep, timeout, python))
        print_json({"version": 1, "findings": findings})
    else:
        findings = _print_as_found(examine(options, deep, timeout, python))
        click.echo(f"\n{_summary(findings, deep)}")
    return status_of(findings)


def _print_as_found(findings: Iterable[Finding]) -> list[Finding]:
    printed = []
    for topic, group in itertools.groupby(findings, key=lambda finding: finding.topic):
        click.secho("GPUs" if topic == "cards" else topic, bold=True)
        for finding in group:
            label = f"  {finding.level:<11}"
            text = finding.cause + (f"\nfix: {finding.fix}" if finding.fix else "")
            body = textwrap.indent(click.format_filename(text), " " * len(label)).lstrip()
            click.echo(click.style(label, fg=COLORS[finding.level]) + body)
            printed.append(finding)
    return printed


def _summary(findings: list[Finding], deep: bool) -> str:
    levels = [finding.level for finding in findings]
    counts = [counted(levels.count(level), level) for level in ("error", "warning") if level in levels]
    verdict = f"{', '.join(counts) or 'No problems'} found."
    return verdict + (" To run a test computation too, add --deep." if not deep else "")
