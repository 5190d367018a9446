"""A run in which the launcher stays: for local workers, a cluster, checkpoints or a report."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from tflaunch.host.leases import HeldLease
from tflaunch.launch.acquire import host_for
from tflaunch.launch.checkpoints import CheckpointFolder
from tflaunch.launch.environment import new_seed, worker_variables
from tflaunch.launch.supervisor import Supervisor, shell_status
from tflaunch.launch.target import Target
from tflaunch.plan.cluster import Cluster, cluster_of
from tflaunch.plan.model import Plan
from tflaunch.protocol.files import expand_path
from tflaunch.protocol.handoff import Handoff
from tflaunch.protocol.messages import say
from tflaunch.protocol.peers import Peers
from tflaunch.spec.load import LoadedSpec

if TYPE_CHECKING:
    from tflaunch.report.recorder import Recorder


def run_as_parent(
    loaded: LoadedSpec,
    plan: Plan,
    handoffs: list[Handoff],
    lease: HeldLease | None,
    target: Target,
    environ: dict[str, str],
) -> int:
    spec, first = loaded.spec, handoffs[0]
    rank = plan.cluster.rank if plan.cluster else 0
    with contextlib.ExitStack() as stack:
        checkpoints = None
        if (folder := spec.checkpoint.dir and expand_path(spec.checkpoint.dir)) and not first.fit_ledger:
            checkpoints = CheckpointFolder(folder, loaded.where("checkpoint.dir"))
        run = seed = new_seed()
        if checkpoints and rank == 0:
            seed = checkpoints.open(run)
        peers = None
        if plan.cluster and plan.cluster.peers[1:] and not first.peers:
            peers = _meet(plan.cluster, first)
            run, seed = peers.exchange([run, seed])[0]
        clusters = stack.enter_context(_local_clusters(plan.local_workers)) if len(handoffs) > 1 else [plan.cluster]

        environments = []
        for handoff, cluster in zip(handoffs, clusters, strict=True):
            if cluster and cluster.peers[1:] and not handoff.peers:
                handoff = handoff._replace(peers=cluster.peers, rank=cluster.rank)
            if handoff.shared_seed is None and (plan.strategy == "multi_worker" or (checkpoints and not handoff.peers)):
                handoff = handoff._replace(shared_seed=seed)
            if checkpoints:
                handoff = handoff._replace(checkpoint_dir=folder, fit_ledger=checkpoints.ledger(run))
            environments.append(environ | worker_variables(plan, handoff, cluster, lease, environ))

        recorder = _recorder(loaded, plan, target, environments[0], rank)
        supervisor = Supervisor(target.command, environments, peers)
        if recorder:
            recorder.start()
        code = supervisor.wait(lambda: checkpoints.mark_stopping(run) if checkpoints else None)
        if recorder:
            recorder.finish(shell_status(code))
        # A script that catches SIGTERM and exits 0 has been stopped, not finished.
        if checkpoints and rank == 0 and code == 0 and not supervisor.told_to_stop:
            checkpoints.clear(run)
    if code < 0 and not (checkpoints and code == -signal.SIGTERM):
        supervisor.die_of(-code)
    return shell_status(code)


def _meet(cluster: Cluster, handoff: Handoff) -> Peers:
    if not handoff.quiet:
        say(f"waiting up to {handoff.peer_timeout:g}s for the other workers")
    return Peers(cluster.peers, cluster.rank, handoff.peer_timeout, "launch")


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


def _recorder(loaded: LoadedSpec, plan: Plan, target: Target, environ: Mapping[str, str], rank: int) -> Recorder | None:
    folder = loaded.spec.report.dir and expand_path(loaded.spec.report.dir)
    if not folder:
        return None
    from tflaunch.report.recorder import Recorder

    folder = os.path.join(folder, f"worker-{rank}") if rank else folder
    return Recorder(folder, loaded, plan, host_for(loaded, environ), target.command, environ)
