"""Building the plan's strategy."""

from __future__ import annotations

import atexit
import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tflaunch.inside.cluster.joining import is_member
from tflaunch.inside.compat import tensorflow as compat
from tflaunch.inside.compat.protocols import Context, Strategy
from tflaunch.inside.job import Job, PlannedStrategy, ScriptStrategy
from tflaunch.inside.notices import script_place
from tflaunch.inside.patches import Feature, Patch
from tflaunch.protocol.errors import SpecError
from tflaunch.protocol.messages import debug


def planned(job: Job) -> Strategy | None:
    """The plan's strategy over the devices that the script has left. This starts TensorFlow's runtime."""
    strategies = job.strategies
    with strategies.lock:
        if strategies.stage is PlannedStrategy.NOT_BUILT and job.plan.strategy != "none":
            strategies.stage = PlannedStrategy.BUILDING
            try:
                strategies.planned = _build(job)
                debug(f"built {type(strategies.planned).__name__}")
            finally:
                strategies.stage = PlannedStrategy.BUILT if strategies.planned else PlannedStrategy.NOT_BUILT
        return strategies.planned


class _LocalStrategies:
    def __init__(self) -> None:
        self.by_devices: dict[tuple[str, ...], Strategy] = {}


def local(job: Job) -> Strategy | None:
    """A strategy over this process's replicas alone, so that no other worker is waited for. None if there is one."""
    whole = planned(job)
    if whole is None or len(whole.extended.worker_devices) == 1:
        return None
    return by_copies(job, whole.extended.worker_devices) if job.plan.strategy == "multi_worker" else whole


def by_copies(job: Job, devices: tuple[str, ...]) -> Strategy:
    kept, strategies = job.state(_LocalStrategies).by_devices, job.strategies
    with strategies.lock:
        if devices not in kept:
            stage, strategies.stage = strategies.stage, PlannedStrategy.BUILDING
            try:
                kept[devices] = tf.distribute.MirroredStrategy(list(devices), tf.distribute.ReductionToOneDevice())
            finally:
                strategies.stage = stage
        return kept[devices]


def local_devices() -> list[str]:
    return [device.name for device in tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")]


def _build(job: Job) -> Any:
    plan = job.plan
    if plan.strategy == "multi_worker":
        if not is_member():
            job.fail(SpecError("only a worker's main process can train in a cluster, and this is a child of it"))
        methods = tf.distribute.experimental.CommunicationImplementation
        # NCCL cannot join the logical devices of one GPU.
        ring = plan.all_reduce in ("copy", "one_device") or plan.split > 1
        method = methods.RING if ring else methods.NCCL if plan.all_reduce == "nccl" else methods.AUTO
        options = tf.distribute.experimental.CommunicationOptions(implementation=method)
        # The first operation may come in the middle of a tf.function's trace.
        with compat.EAGER_MODE.get()():
            return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    names = local_devices()
    if plan.strategy == "one_device":
        return tf.distribute.OneDeviceStrategy(names[0])
    return tf.distribute.MirroredStrategy(names, _reducer(plan.all_reduce, names))


def _reducer(method: str, names: list[str]) -> object:
    gpus = len(tf.config.get_visible_devices("GPU"))
    if method == "copy":
        # The hierarchy assumes the wiring of a machine with eight GPUs.
        return tf.distribute.HierarchicalCopyAllReduce() if gpus == 8 else tf.distribute.ReductionToOneDevice()
    if method == "one_device" or 0 < gpus < len(names):
        return tf.distribute.ReductionToOneDevice()
    return tf.distribute.NcclAllReduce() if method == "nccl" and gpus else None


def enter_script_scope(job: Job) -> None:
    """For `scope: script`. To a script, the end of TensorFlow's import is the moment before its own first line."""
    if job.plan.scope == "script" and not job.is_helper_process() and (strategy := planned(job)):
        scope = strategy.scope()
        scope.__enter__()
        atexit.register(_leave, scope)
        job.strategies.stage = PlannedStrategy.ENTERED


def _leave(scope: contextlib.AbstractContextManager[object]) -> None:
    # Left to the interpreter's teardown, it would end with a complaint about nesting.
    with contextlib.suppress(Exception):
        scope.__exit__(None, None, None)


def _note_strategy(job: Job, new: Callable[[Strategy], None], strategy: Strategy) -> None:
    new(strategy)
    if compat.is_default(strategy) or not job.strategies.note_made(ScriptStrategy.MADE):
        return
    kind = type(strategy).__name__
    if job.plan.strategy == "multi_worker" and kind in ("MirroredStrategy", "OneDeviceStrategy"):
        job.notice(f"warning: {script_place()}: under the script's own {kind}, each worker trains alone", kind)


def _join_first(job: Job, start_runtime: Callable[[Context], None], context: Context) -> None:
    """TensorFlow can join a cluster only as its runtime starts, which the script's first operation brings about."""
    strategies = job.strategies
    if (strategies.stage, strategies.script) == (PlannedStrategy.NOT_BUILT, ScriptStrategy.NONE) and is_member():
        planned(job)
    start_runtime(context)


def _worker_devices(
    job: Job, find: Callable[..., tuple[tuple[str, ...], str]], extended: object, resolver: object, worker: str
) -> tuple[tuple[str, ...], str]:
    """TensorFlow gives a worker without GPUs one replica, however many logical CPUs it has."""
    names, kind = find(extended, resolver, worker)
    if job.strategies.stage is PlannedStrategy.BUILDING and kind == "CPU":
        names = tuple(f"{worker}/device:CPU:{index}" for index in range(job.plan.cpu_devices))
    return names, kind


NOTE_STRATEGY = Patch(compat.NEW_STRATEGY, _note_strategy)
MULTI_WORKER = Feature(
    "`workers`",
    lambda plan: plan.strategy == "multi_worker",
    (NOTE_STRATEGY, Patch(compat.START_RUNTIME, _join_first), Patch(compat.WORKER_DEVICES, _worker_devices)),
    (compat.DEFAULT_STRATEGY, compat.EAGER_MODE),
)
