"""A run in which the launcher stays as the job's parent."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import socket
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from tflaunch.host.processes import shell_status
from tflaunch.jobs import own
from tflaunch.launch.acquire import Grant
from tflaunch.launch.environment import worker_variables
from tflaunch.launch.pod_files import PodFiles, mount_points
from tflaunch.launch.supervise.deaths import Deaths
from tflaunch.launch.supervise.meeting import meet, new_run, with_rank, with_seed
from tflaunch.launch.supervise.signals import SignalRelay, take_default_action
from tflaunch.launch.supervise.supervisor import Saving, Supervisor
from tflaunch.launch.supervise.time_limits import TimeLimits
from tflaunch.launch.target import Target
from tflaunch.plan.cluster import Cluster, cluster_of
from tflaunch.protocol.errors import KUBERNETES_JOB_VARIABLE, TflaunchError
from tflaunch.protocol.files import expand_path
from tflaunch.protocol.handoff import Handoff, read_handoff
from tflaunch.protocol.messages import debug, report_error
from tflaunch.protocol.project import APP
from tflaunch.spec.load import LoadedSpec

# From the workers' environments to the command and environments of the processes that stand for their containers.
Containers = Callable[[list[dict[str, str]]], contextlib.AbstractContextManager[tuple[list[str], list[dict[str, str]]]]]


def run_as_parent(
    loaded: LoadedSpec,
    grant: Grant,
    handoffs: list[Handoff],
    target: Target,
    environ: dict[str, str],
    versions: dict[str, str] | None,
    containers: Containers | None = None,
) -> int:
    """`versions` are those of the job's Python, or None if that is not known before it starts."""
    spec, plan, first = loaded.spec, grant.plan, handoffs[0]
    rank = plan.cluster.rank if plan.cluster else 0
    if spec.report.dir:  # A job without a report should not wait for these imports.
        from tflaunch.report.comparison.baseline import conclude, read_baseline
        from tflaunch.report.recorder import Recorder

        baseline = read_baseline(loaded, os.environ)
    own.fill_closed_streams()
    with contextlib.ExitStack() as stack:
        checkpoints = None
        if (folder := spec.checkpoint.dir and expand_path(spec.checkpoint.dir)) and not first.fit_ledger:
            from tflaunch.launch.checkpoints.folder import CheckpointFolder

            checkpoints = CheckpointFolder(folder, loaded, target, environ)
        run = new_run()
        if checkpoints and rank == 0:
            run = run._replace(seed=checkpoints.open(run.number))
        own.current.listener("running")
        peers, run = meet(plan.cluster, first, run)
        clusters = stack.enter_context(_local_clusters(plan.local_workers)) if len(handoffs) > 1 else [plan.cluster]

        versions_log = first.versions_log
        if spec.report.dir and versions is None:
            with contextlib.suppress(OSError):
                versions_log = stack.enter_context(tempfile.NamedTemporaryFile(prefix="tflaunch-versions-")).name

        # A nested run's limit is not for the stalls of its siblings, which share the outer run's folder.
        is_nested_with_limit = spec.timeout.stall and not own.current.entry
        progress = (None if is_nested_with_limit else first.progress_dir) or _scratch_folder(stack)
        handoffs = [handoff._replace(progress_dir=progress) for handoff in handoffs]
        environments = []
        for handoff, cluster in zip(handoffs, clusters, strict=True):
            handoff = with_rank(handoff, cluster)._replace(versions_log=versions_log)
            handoff = with_seed(checkpoints.hand_over(handoff, run.number) if checkpoints else handoff, run.seed)
            environments.append(environ | worker_variables(plan, handoff, cluster, grant.lease, environ))

        recorder = None
        if spec.report.dir:
            reports = expand_path(os.path.join(spec.report.dir, f"worker-{rank}" if rank else ""))
            recorder = Recorder(
                reports,
                loaded,
                plan,
                grant.host,
                target.command,
                environments[0],
                versions,
                versions_log,
                None if rank else baseline,
            )
        command = target.command
        if containers:
            command, environments = stack.enter_context(containers(environments))
        signals = SignalRelay(lambda: checkpoints.mark_stopping(run.number) if checkpoints else None)
        saving = Saving(functools.partial(checkpoints.trainers, run.number), spec.deploy.grace) if checkpoints else None
        told = Path(progress or os.devnull)
        limits = TimeLimits(spec.timeout, told, spec.deploy.grace) if spec.timeout.is_set else None
        deaths = Deaths(told, in_container=bool(containers))
        is_pods_job = os.environ.get(KUBERNETES_JOB_VARIABLE) and not read_handoff(os.environ)
        pod_files = PodFiles(Path(APP), mount_points()) if is_pods_job and os.getcwd() == APP else None
        supervisor = Supervisor(command, environments, peers, signals, saving, limits)
        if recorder:
            recorder.start()
        code = supervisor.wait()
        if not supervisor.finish_output(to_pipes=False):
            code = code or 1
        if cause := deaths.cause(shell_status(supervisor.own_failure)):
            report_error(TflaunchError(cause))
        # A script that catches SIGTERM or SIGUSR1 and exits 0 may have been stopped, not finished.
        finished = code == 0 and not signals.told_or_warned
        if recorder:
            recorder.finish(shell_status(code), job_is_child=not containers, has_succeeded=finished)
        if pod_files and not signals.told_to_end:
            pod_files.keep(os.uname().nodename)
        debug(f"the job {'has finished' if finished else 'was stopped or has failed'}, status {shell_status(code)}")
        if checkpoints and rank == 0 and finished:
            debug(f"removing this run's checkpoints from {folder}")
            checkpoints.clear(run.number)
    supervisor.finish_output(to_pipes=True)
    own.current.end(shell_status(code), stopped=bool(signals.told_to_end or (code == 0 and not finished)))
    if recorder and spec.report.baseline and code == 0 and rank == 0:
        conclude(loaded, recorder.record, recorder.comparison, os.environ, quiet=first.quiet)
    if code < 0 and not (checkpoints and code == -signal.SIGTERM):
        take_default_action(-code)
    return shell_status(code)


def _scratch_folder(stack: contextlib.ExitStack) -> str | None:
    """For a job that has no entry in the list of jobs."""
    with contextlib.suppress(OSError):
        return stack.enter_context(tempfile.TemporaryDirectory(prefix="tflaunch-", ignore_cleanup_errors=True))
    return None


@contextlib.contextmanager
def _local_clusters(count: int) -> Iterator[list[Cluster | None]]:
    """A cluster on loopback as each worker sees it. Bound but not listening, a port is kept from other programs."""
    with contextlib.ExitStack() as stack:
        addresses = []
        for _ in range(count):
            reservation = stack.enter_context(socket.socket())
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind(("127.0.0.1", 0))
            addresses.append("{}:{}".format(*reservation.getsockname()))
        yield [cluster_of(addresses, rank) for rank in range(count)]
