"""`tflaunch run`, step by step."""

from __future__ import annotations

import os
import signal

from tflaunch.jobs import own
from tflaunch.launch.acquire import Grant, acquire
from tflaunch.launch.environment import handoff_for, worker_variables
from tflaunch.launch.python.choice import JobPython, job_python
from tflaunch.launch.python.interpreter import Interpreter
from tflaunch.launch.python.limitations import as_applied, refuse_old_python
from tflaunch.launch.target import Target, start_failure
from tflaunch.plan.cluster import find_cluster
from tflaunch.plan.explain import banner
from tflaunch.plan.model import Plan
from tflaunch.protocol.errors import KUBERNETES_JOB_VARIABLE
from tflaunch.protocol.files import expand_path
from tflaunch.protocol.handoff import Handoff, read_handoff
from tflaunch.protocol.messages import debug, say
from tflaunch.report.expect import check_expected
from tflaunch.spec.load import LoadedSpec


def run_job(loaded: LoadedSpec, target: Target, *, quiet: bool, trace: str | None) -> int:
    """Become the user's program or, where something must outlive it, watch over it and return its status."""
    spec, python = loaded.spec, choose_python(loaded, target)
    target, environ = python.target, python.environ
    executable = target.executable(environ | spec.env)
    cluster = find_cluster(loaded, environ)
    refuse_old_python(loaded, cluster, python.interpreter)
    grant = acquire(loaded, environ, target.description, cluster, python.build())
    plan, lease, _ = grant
    versions = python.versions() if spec.report.dir or spec.report.expect else None
    grant, handoffs = prepare_start(loaded, grant, target, python.interpreter, versions, quiet=quiet, trace=trace)
    if outer := read_handoff(environ):
        handoffs = [handoff.checked_for(outer) for handoff in handoffs]
        handoffs[0] = handoffs[0]._replace(progress_dir=handoffs[0].progress_dir or outer.progress_dir)
    checkpoint_dir = spec.checkpoint.dir and expand_path(spec.checkpoint.dir)
    reasons_to_stay = {"a report": bool(spec.report.dir), "local workers": plan.local_workers > 1}
    reasons_to_stay["a time limit"] = spec.timeout.is_set
    reasons_to_stay["saying what kills it"] = bool(python.interpreter and python.interpreter.site)
    reasons_to_stay["the status in `tflaunch jobs`"] = own.current.is_named
    reasons_to_stay["the status of an evicted pod"] = bool(os.environ.get(KUBERNETES_JOB_VARIABLE)) and not outer
    if outer and (outer.peers or (outer.checkpoint_dir and outer.checkpoint_dir == checkpoint_dir)):
        handoffs = [handoff.within(outer) for handoff in handoffs]
    else:
        reasons_to_stay |= {"checkpoints": bool(checkpoint_dir), "a cluster": bool(cluster and cluster.peers[1:])}
    if reasons := " and ".join(reason for reason, applies in reasons_to_stay.items() if applies):
        debug(f"staying as the parent of {executable}, for {reasons}")
        from tflaunch.launch.supervise.parent import run_as_parent

        return run_as_parent(loaded, grant, handoffs, target, environ, versions)
    debug(f"exec {executable}, as nothing has to outlive it")
    return _become(executable, target.command, environ | worker_variables(plan, handoffs[0], cluster, lease, environ))


def prepare_start(
    loaded: LoadedSpec,
    grant: Grant,
    target: Target,
    interpreter: Interpreter | None,
    versions: dict[str, str] | None,
    *,
    quiet: bool,
    trace: str | None,
) -> tuple[Grant, list[Handoff]]:
    """Check `report.expect` and print the banner. Returns the grant as it will be applied, and each worker's plan."""
    spec, (plan, _, host) = loaded.spec, grant
    unchecked = check_expected(spec.report.expect, loaded, plan, host, versions) if spec.report.expect else None
    if loaded.trial and not quiet:
        say(f"trial {loaded.trial.number}: {loaded.trial.title}")
    applied, applied_spec = as_applied(plan, loaded, interpreter, trace)
    announce(applied, applied_spec, quiet=quiet)
    if not interpreter and not quiet:
        say(
            f"{target.description} is not Python, so only the choice of GPUs and memory growth apply to it; limits "
            "and strategies apply to any Python that it starts"
        )
        if unchecked:
            say(f"the versions in {spec.report.expect} are compared when that Python imports TensorFlow")

    trace_dir = trace and expand_path(trace)
    handoffs = [
        handoff_for(spec, plan, worker)._replace(quiet=quiet, trace_dir=trace_dir, expected_versions=unchecked)
        for worker in range(plan.local_workers)
    ]
    handoffs = [handoff._replace(trial_log=own.current.trial_log) for handoff in handoffs]
    if own.current.entry:
        handoffs[0] = handoffs[0]._replace(progress_dir=str(own.current.entry.progress))
    return grant._replace(plan=applied), handoffs


def choose_python(loaded: LoadedSpec, target: Target) -> JobPython:
    """The warning comes first, as the wrong environment is a likely cause of any error that follows."""
    python = job_python(target, loaded.spec.env, os.environ)
    if warning := python.environment_warning():
        say(f"warning: {'; '.join(warning)}")
    elif target.is_python and target.python is None and python.interpreter and not python.interpreter.site:
        say("warning: tflaunch's own Python has no TensorFlow; name your project's environment with --python")
    return python


def announce(plan: Plan, loaded: LoadedSpec, *, quiet: bool) -> None:
    for warning in plan.warnings:
        say(f"warning: {warning}")
    for line in [] if quiet else banner(plan, loaded):
        say(line)


def _become(executable: str, command: list[str], environ: dict[str, str]) -> int:
    # Python ignores these two, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(executable, command, environ)
    except OSError as error:
        raise start_failure(command[0], error) from None
