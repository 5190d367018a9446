"""`tflaunch run`, step by step."""

from __future__ import annotations

import os
import signal

from tflaunch.launch.acquire import acquire
from tflaunch.launch.environment import handoff_for, worker_variables
from tflaunch.launch.target import Target, start_failure
from tflaunch.plan.cluster import find_cluster
from tflaunch.plan.explain import banner
from tflaunch.plan.model import Plan
from tflaunch.protocol import cuda
from tflaunch.protocol.files import expand_path
from tflaunch.protocol.handoff import read_handoff
from tflaunch.protocol.messages import debug, say
from tflaunch.report.expect import check_expected
from tflaunch.spec.load import LoadedSpec


def run_job(loaded: LoadedSpec, target: Target, *, quiet: bool, trace: str | None) -> int:
    """Become the user's program or, where something must outlive it, watch over it and return its status."""
    spec, environ = loaded.spec, dict(os.environ)
    program_environ = environ | spec.env
    executable = target.executable(program_environ)
    # Another interpreter's libraries are checked inside it, as it imports TensorFlow.
    own_libraries = target.uses_this_interpreter(program_environ) and not (
        spec.env.keys() & {"LD_LIBRARY_PATH", "PYTHONPATH"}
    )
    site = cuda.tensorflow_site() if own_libraries else None
    cluster = find_cluster(loaded, environ)
    grant = acquire(loaded, environ, target.description, cluster, lambda: cuda.library_problem(site))
    plan, lease, host = grant
    if spec.report.expect:
        check_expected(spec.report.expect, loaded, plan, host)
    announce(plan, loaded, quiet=quiet)
    if (limitation := target.limitation(program_environ)) and not quiet:
        say(limitation)

    handoffs = [
        handoff_for(spec, plan, worker)._replace(quiet=quiet, trace_dir=trace and expand_path(trace))
        for worker in range(plan.local_workers)
    ]
    outer = read_handoff(environ)
    checkpoint_dir = spec.checkpoint.dir and expand_path(spec.checkpoint.dir)
    reasons_to_stay = {"a report": bool(spec.report.dir), "local workers": plan.local_workers > 1}
    if outer and (outer.peers or (outer.checkpoint_dir and outer.checkpoint_dir == checkpoint_dir)):
        handoffs = [handoff.within(outer) for handoff in handoffs]
    else:
        reasons_to_stay |= {"checkpoints": bool(checkpoint_dir), "a cluster": bool(cluster and cluster.peers[1:])}
    if reasons := " and ".join(reason for reason, applies in reasons_to_stay.items() if applies):
        debug(f"staying as the parent of {executable}, for {reasons}")
        from tflaunch.launch.parent import run_as_parent

        return run_as_parent(loaded, grant, handoffs, target, environ)
    debug(f"exec {executable}, as nothing has to outlive it")
    return _become(executable, target.command, environ | worker_variables(plan, handoffs[0], cluster, lease, environ))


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
