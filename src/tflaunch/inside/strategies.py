"""The job's strategy, and what to say when training goes on without it."""

from __future__ import annotations

import atexit
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tflaunch.inside import devices, private, state
from tflaunch.protocol.errors import SpecError

HOW_TO_DISTRIBUTE = "make the variables under tflaunch.strategy().scope(), and run each step with its run()"

building = False
script_has_its_own = False
_planned: Any = None
_script_scope = contextlib.ExitStack()
_lock = threading.RLock()
_thread = threading.local()


def install() -> None:
    if state.plan.strategy == "none":
        return
    private.NEW_STRATEGY.wrap(_note_strategy)
    private.WORKER_DEVICES.wrap(_worker_devices)
    private.TAPE_GRADIENT.wrap(_tape_gradient)
    private.NEW_SESSION.wrap(_new_session)
    private.V1_APPLY_GRADIENTS.wrap(_v1_apply_gradients)


def for_script() -> Any:
    import tensorflow as tf

    return planned() or tf.distribute.get_strategy()


def planned() -> Any:
    """The plan's strategy over the devices that the script has left, or None. This starts TensorFlow's runtime."""
    global _planned, building
    with _lock:
        if _planned is None and state.plan.strategy != "none" and not building:
            building = True
            try:
                _planned = _build()
            finally:
                building = False
        return _planned


def local_devices() -> list[str]:
    import tensorflow as tf

    return [device.name for device in tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")]


def _build() -> Any:
    import tensorflow as tf

    from tflaunch.inside import cluster

    plan = state.plan
    if plan.strategy == "multi_worker":
        if not cluster.is_member():
            state.fail(SpecError("only a worker's main process can train in a cluster, and this is a child of it"))
        methods = tf.distribute.experimental.CommunicationImplementation
        # NCCL cannot join the logical devices of one card.
        ring = plan.all_reduce in ("copy", "one_device") or plan.split > 1
        method = methods.RING if ring else methods.NCCL if plan.all_reduce == "nccl" else methods.AUTO
        options = tf.distribute.experimental.CommunicationOptions(implementation=method)
        # The first operation may come in the middle of a tf.function's trace.
        with private.EAGER_MODE.get()():
            return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    names = local_devices()
    if plan.strategy == "one_device":
        return tf.distribute.OneDeviceStrategy(names[0])
    return tf.distribute.MirroredStrategy(names, _reducer(names))


def _reducer(names: list[str]) -> Any:
    import tensorflow as tf

    method = state.plan.all_reduce
    cards = len(tf.config.get_visible_devices("GPU"))
    if method == "copy":
        # The hierarchy assumes the wiring of a machine with eight cards.
        return tf.distribute.HierarchicalCopyAllReduce() if cards == 8 else tf.distribute.ReductionToOneDevice()
    if method == "one_device" or 0 < cards < len(names):
        return tf.distribute.ReductionToOneDevice()
    return tf.distribute.NcclAllReduce() if method == "nccl" and cards else None


def enter_script_scope() -> None:
    """No script can tell the moment that TensorFlow has been imported from the moment before its own first line."""
    if state.plan.scope == "script" and not state.is_helper_process() and (strategy := planned()):
        _script_scope.enter_context(strategy.scope())
        atexit.register(_leave_script_scope)
        devices.started_early = True


def _leave_script_scope() -> None:
    # Left to the interpreter's teardown, it would end with a complaint about nesting.
    with contextlib.suppress(Exception):
        _script_scope.close()


def _note_strategy(new: Callable[..., None], strategy: Any, *args: Any, **kwargs: Any) -> None:
    global script_has_its_own
    new(strategy, *args, **kwargs)
    kind = type(strategy).__name__
    if building or kind == "_DefaultDistributionStrategy":
        return
    script_has_its_own = True
    if state.plan.strategy == "multi_worker" and kind in ("MirroredStrategy", "OneDeviceStrategy"):
        state.notice(f"warning: {state.script_place()}: under the script's own {kind}, each worker trains alone", kind)


def _worker_devices(find: Callable[..., Any], extended: Any, resolver: Any, worker: str) -> Any:
    """TensorFlow gives a worker without GPUs one replica, however many logical CPUs it has."""
    names, kind = find(extended, resolver, worker)
    if building and kind == "CPU":
        names = tuple(f"{worker}/device:CPU:{index}" for index in range(state.plan.cpu_devices))
    return names, kind


@contextlib.contextmanager
def accounted_for() -> Iterator[None]:
    """Within this, training is `fit`'s, which says for itself where it runs."""
    before, _thread.in_fit = getattr(_thread, "in_fit", False), True
    try:
        yield
    finally:
        _thread.in_fit = before


def on_one_device(what: str, way_out: str, *, trains: bool = True) -> None:
    """Say that the other devices sit idle. In a cluster, each worker would train a model of its own: an error."""
    place = state.script_place()
    if state.plan.strategy == "multi_worker":
        if trains:
            state.fail(SpecError(f"{place}: {what}, so it cannot be spread over the workers", way_out))
    elif state.plan.strategy == "mirrored" and (idle := len(local_devices()) - 1):
        state.notice(
            f"warning: {place}: {what}, so it runs on one device and {idle} other(s) sit idle; to use them, {way_out}",
            what,
        )


def _undistributed() -> bool:
    import tensorflow as tf

    return not (script_has_its_own or tf.distribute.has_strategy() or getattr(_thread, "in_fit", False))


def _tape_gradient(
    gradient: Callable[..., Any], tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
) -> Any:
    import tensorflow as tf

    # Gradients for an input, as in a saliency map, train nothing.
    if _undistributed() and any(getattr(source, "trainable", False) for source in tf.nest.flatten(sources)):
        on_one_device("this training step has no strategy", HOW_TO_DISTRIBUTE)
    return gradient(tape, target, sources, *args, **kwargs)


def _new_session(new: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    new(*args, **kwargs)
    if _undistributed() and state.plan.strategy == "mirrored":
        state.notice(
            f"warning: {state.script_place()}: a v1 session runs on one device and the others sit idle; to use them, "
            "place its work with tf.device and set `strategy: none`",
            "session",
        )


def _v1_apply_gradients(apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if _undistributed() and state.plan.strategy == "multi_worker":
        on_one_device("this v1 optimizer has no strategy", HOW_TO_DISTRIBUTE)
    return apply(*args, **kwargs)
