"""This worker's part in a cluster: joining it, once, and agreeing with the other workers."""

from __future__ import annotations

import contextlib
import json
import os
import signal
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from tflaunch.inside import private, seeds, state, strategies
from tflaunch.protocol.errors import SpecError, TryLater

if TYPE_CHECKING:
    from tflaunch.protocol.peers import Peers

# Set by the first process of a worker to import TensorFlow. Its children must not take its place in the cluster.
MEMBER_VARIABLE = "TFLAUNCH_CLUSTER_MEMBER"

peers: Peers | None = None
joined_by_script = False
_joining = False


def is_chief() -> bool:
    if state.plan.peers:
        return state.plan.rank == 0
    config = json.loads(os.environ.get("TF_CONFIG") or "{}")
    task, jobs = config.get("task", {}), config.get("cluster", {})
    return not jobs or (task.get("type"), int(task.get("index", 0))) == ("chief" if "chief" in jobs else "worker", 0)


def is_member() -> bool:
    return os.environ.get(MEMBER_VARIABLE) == str(os.getpid())


def install() -> None:
    if len(state.plan.peers) < 2:
        return
    if not state.is_helper_process():
        os.environ.setdefault(MEMBER_VARIABLE, str(os.getpid()))
    private.NEW_MULTI_WORKER.wrap(_meet_first)
    if state.plan.strategy == "multi_worker":
        private.START_RUNTIME.wrap(_join_first)


def agree(point: str, value: Any) -> list[Any]:
    """Every worker's value at this point of the program, by rank; outside a cluster, just this one's."""
    if peers is None:
        return [value]
    with _ending_on_failure():
        points, values = zip(*peers.exchange([point, value]), strict=True)
    if len(set(points)) > 1:
        state.fail(
            SpecError(
                f"{state.script_place()}: the workers are at different points of fit ({', '.join(points)})",
                "make the same fit calls, with the same epochs, steps and validation, on every worker",
            )
        )
    return list(values)


def broadcast(data: bytes) -> bytes:
    assert peers
    with _ending_on_failure():
        return peers.broadcast(data)


@contextlib.contextmanager
def _ending_on_failure() -> Iterator[None]:
    try:
        yield
    except TryLater as error:
        state.fail(error)


def _join_first(start_runtime: Callable[[Any], None], context: Any) -> None:
    """TensorFlow can join a cluster only as its runtime starts, which the script's first operation brings about."""
    global _joining
    if not _joining and is_member():
        _joining = True
        if not strategies.script_has_its_own:
            strategies.planned()
    start_runtime(context)


def _meet_first(join: Callable[..., None], extended: Any, resolver: Any) -> None:
    global peers, joined_by_script, _joining
    from tflaunch.protocol.peers import Peers

    plan = state.plan
    _joining = True
    listed = {address for job in resolver.cluster_spec().as_dict().values() for address in job}
    if peers is None and listed.issuperset(plan.peers):
        with _ending_on_failure():
            peers = Peers(plan.peers, plan.rank, plan.peer_timeout, "join")
    if not strategies.building:
        joined_by_script = True
        seeds.stop_sharing()
    # A script with its own strategy may count on TensorFlow's handling of preemption.
    with _sigterm_untouched() if strategies.building or plan.checkpoint_dir else contextlib.nullcontext():
        join(extended, resolver)


@contextlib.contextmanager
def _sigterm_untouched() -> Iterator[None]:
    """On joining a cluster, TensorFlow installs a handler that only takes note of SIGTERM, and the job would go on."""
    import ctypes

    # Through libc, as Python sets handlers only in the main thread. The buffer is larger than any `struct sigaction`.
    sigaction, before = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(512)
    sigaction(signal.SIGTERM, None, before)
    try:
        yield
    finally:
        sigaction(signal.SIGTERM, before, None)
