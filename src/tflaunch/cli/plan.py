from __future__ import annotations

import os
from pathlib import Path

import click

from tflaunch.cli.options import print_json, spec_options
from tflaunch.host.read import load_host
from tflaunch.launch.acquire import host_for, with_rivals
from tflaunch.plan.cluster import find_cluster
from tflaunch.plan.explain import explanation
from tflaunch.plan.make import make_plan
from tflaunch.protocol import cuda
from tflaunch.protocol.messages import say
from tflaunch.report.expect import check_expected
from tflaunch.spec.load import SpecOptions, load_spec


@click.command("plan")
@spec_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--host", "host_file", metavar="FILE", help="Plan for the machine that `devices --json` described.")
@click.argument("script", required=False, type=click.Path(path_type=Path))
def command(options: SpecOptions, as_json: bool, host_file: str | None, script: Path | None) -> None:
    """Show which GPUs `run` would take, and why. SCRIPT only helps to find the spec."""
    loaded = load_spec(options, os.environ, script)
    if host_file:
        host = load_host(host_file)
    else:
        host = host_for(loaded, os.environ, lambda: cuda.library_problem(cuda.tensorflow_site()))
        host = with_rivals(host, os.environ)
    plan = make_plan(loaded, host, os.environ, find_cluster(loaded, os.environ))
    if loaded.spec.report.expect:
        check_expected(loaded.spec.report.expect, loaded, plan, host)
    for warning in plan.warnings:
        say(f"warning: {warning}")
    if as_json:
        print_json(plan)
    else:
        click.echo("\n".join(explanation(plan, loaded)))
