"""Joining the cluster, once, whether the strategy that does so is the plan's or the script's."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
from collections.abc import Callable, Iterator
from typing import Any

from tflaunch.inside.cluster import loopback
from tflaunch.inside.cluster.agreeing import ending_on_failure
from tflaunch.inside.compat import tensorflow as compat
from tflaunch.inside.job import Job, ScriptStrategy
from tflaunch.inside.patches import Feature, Patch
from tflaunch.inside.runtime.seeds import SharedSeed
from tflaunch.protocol.peers import Peers

# Set by the first process of a worker to import TensorFlow. Its children must not take its place in the cluster.
MEMBER_VARIABLE = "TFLAUNCH_CLUSTER_MEMBER"


def claim_membership(job: Job) -> None:
    if job.plan.peers[1:] and not job.is_helper_process():
        os.environ.setdefault(MEMBER_VARIABLE, str(os.getpid()))


def is_member() -> bool:
    return os.environ.get(MEMBER_VARIABLE) == str(os.getpid())


def _meet_first(job: Job, join: Callable[..., None], extended: object, resolver: Any) -> None:
    plan = job.plan
    by_script = job.strategies.note_made(ScriptStrategy.JOINED_CLUSTER)
    listed = {address for addresses in resolver.cluster_spec().as_dict().values() for address in addresses}
    if job.peers is None and listed.issuperset(plan.peers):
        with ending_on_failure(job):
            job.peers = Peers(plan.peers, plan.rank, plan.peer_timeout, "join")
    if by_script:
        job.state(SharedSeed).stop()
    # A script with its own strategy may count on TensorFlow's handling of preemption.
    with contextlib.nullcontext() if by_script and not plan.checkpoint_dir else _sigterm_untouched():
        join(extended, resolver)
    loopback.close_to_other_machines(job)


def _new_server(job: Job, new: Callable[[object], None], server: object) -> None:
    new(server)
    loopback.close_to_other_machines(job)


@contextlib.contextmanager
def _sigterm_untouched() -> Iterator[None]:
    """On joining a cluster, TensorFlow installs a handler that only takes note of SIGTERM, and the job would go on."""
    # Through libc, as Python sets handlers only in the main thread. The buffer is larger than any `struct sigaction`.
    sigaction, before = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(512)
    sigaction(signal.SIGTERM, None, before)
    try:
        yield
    finally:
        sigaction(signal.SIGTERM, before, None)


MEETING = Feature(
    "`workers`",
    lambda plan: plan.peers[1:],
    (Patch(compat.JOIN_CLUSTER, _meet_first), Patch(compat.NEW_SERVER, _new_server)),
)
