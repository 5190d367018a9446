from __future__ import annotations

import os

import click
from msgspec.structs import replace

from tflaunch.cli.options import TargetCommand, job_options, python_option, spec_options, with_choice
from tflaunch.jobs import own
from tflaunch.launch.current import enter_project, load_current
from tflaunch.launch.folders import with_variables_expanded
from tflaunch.launch.job import run_job
from tflaunch.launch.target import Target
from tflaunch.protocol.errors import GpuUnavailable, TryLater
from tflaunch.spec.load import SpecOptions
from tflaunch.spec.report import DEFAULT_REPORT_DIR
from tflaunch.spec.sweep import Sweep
from tflaunch.sweep.trial import for_trial, numbered_trial, refuse_placeholders, with_one_gpu_by_default, within

TRIAL_VARIABLE = "TFLAUNCH_TRIAL"


@click.command("run", cls=TargetCommand)
@spec_options
@python_option
@job_options
@click.option("--image", metavar="IMAGE", help="Run in a container of this image.")
@click.option("--report", metavar="DIR", help="Write run.json and report.html to this folder.")
@click.option("--expect", metavar="FILE", help="Exit with 69 if the GPUs or versions differ from this run.json.")
@click.option("--baseline", metavar="FILE", help="Exit with 65 if this run is worse than the one in this run.json.")
@click.option("--trace", metavar="DIR", help="Profile a few steps, and list the operations that ran on the CPU.")
@click.option(
    "--trial", metavar="N", envvar=TRIAL_VARIABLE, help="Run only this trial of the spec's sweep. The first is 0."
)
@click.option("--timeout", metavar="TIME", help="Save, stop and exit with 124 after this long, such as 4h.")
@click.option("--resume", is_flag=True, help="Use the checkpoints although the job has changed.")
@click.option("--fresh", is_flag=True, help="Set the job's checkpoints aside, and start again.")
@click.option("-q", "--quiet", is_flag=True, help="Print only warnings and errors.")
def command(
    options: SpecOptions,
    on: str | None,
    name: str | None,
    detach: bool,
    image: str | None,
    report: str | None,
    expect: str | None,
    baseline: str | None,
    trace: str | None,
    trial: str | None,
    timeout: str | None,
    resume: bool,
    fresh: bool,
    quiet: bool,
    target: Target,
) -> int:
    """Run a script, a module or any command on the spec's GPUs.

    Options for tflaunch come first; everything after the script goes to the script:

    \b
        tflaunch run --gpus count=2 train.py --epochs 5
    """
    if on and image:
        raise click.UsageError("--on builds the project's own image. Choose one of --on and --image.")
    if baseline and trial is not None:
        raise click.UsageError("The trials of a sweep are not compared with a baseline. Use `tflaunch compare`.")
    if target.arguments in (("-m",), ("--",)) or not (target.arguments or image or on):
        raise click.UsageError("Name what to run: train.py, -m MODULE or -- COMMAND.")
    if detach and target.arguments[:1] == ("-",):
        raise click.UsageError("A detached job has no standard input to read the script from.")
    if timeout is not None:
        options = replace(options, settings=(*options.settings, f"timeout.total={timeout}"))
    loaded = load_current(options, target.script)
    # Elsewhere, variables have the values that they have there.
    loaded = with_choice(loaded if on else with_variables_expanded(loaded, os.environ), resume=resume, fresh=fresh)
    spec = loaded.spec
    if (resume or fresh) and not spec.checkpoint.dir:
        raise click.UsageError("--resume and --fresh are about checkpoints, and the spec has no checkpoint.dir.")
    baseline = baseline or spec.report.baseline
    # Only a run that has a record can become the next baseline.
    report = report or spec.report.dir or (DEFAULT_REPORT_DIR if baseline else None)
    record = replace(spec.report, dir=report, expect=expect or spec.report.expect, baseline=baseline)
    loaded = replace(loaded, spec=replace(spec, report=record))
    if (spec.sweep.over or on) and not target.arguments:
        target = replace(target, arguments=spec.deploy.command)
    if on and not target.arguments:
        raise click.UsageError("Name what to run, here or in deploy.command: train.py, -m MODULE or -- COMMAND.")
    if trial is None:
        refuse_placeholders(loaded, target)
    else:
        os.environ.pop(TRIAL_VARIABLE, None)  # A run inside the trial is not another trial.
        chosen = numbered_trial(loaded, trial)
        loaded.check_placeholders(target.arguments)
        loaded, target = for_trial(loaded if on else with_one_gpu_by_default(loaded), target, chosen)
        trace = within(trace, chosen)
    if on:
        from tflaunch.cli.elsewhere import run_on
        from tflaunch.places.request import default_name, request_for

        loaded = replace(loaded, spec=replace(loaded.spec, sweep=Sweep()))
        there = [*(["--quiet"] if quiet else []), *(["--trace", trace] if trace else [])]
        request = request_for(loaded, target, default_name(loaded, target) if name is None else name, there)
        return run_on(on, request, detach=detach, quiet=quiet)

    def run() -> int:
        try:
            if not image:
                enter_project(loaded, target.script)
                return run_job(loaded, target, quiet=quiet, trace=trace)
            from tflaunch.places.docker.run import run_in_image

            return run_in_image(image, loaded, target, quiet=quiet, trace=trace)
        except (GpuUnavailable, TryLater) as error:
            from tflaunch.report.refusal import record_refusal

            record_refusal(loaded, list(target.arguments), error)
            raise

    # A run inside another job is part of that job, unless it has a name, a log or a record of its own.
    is_named = name is not None or detach
    if is_named or loaded.spec.report.dir or not own.enclosing_jobs():
        own.current.register(name, target.description, target.arguments, spec.deploy.grace, needed=is_named)
    return own.current.run_detached(run) if detach else own.current.run(run)
