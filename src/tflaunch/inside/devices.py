"""The plan's last word on TensorFlow's devices, given wherever TensorFlow is about to open one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any

from tflaunch.inside import limits, noise, private, state, visibility
from tflaunch.protocol import cuda
from tflaunch.protocol.errors import GpuUnavailable
from tflaunch.protocol.handoff import GROWTH_VARIABLE

# Set when tflaunch, not the script, started the runtime: the script's set-up then comes too late through no fault.
started_early = False
_cards: list[str] = []
_script_wants_growth = False


def install() -> None:
    private.LIST_PHYSICAL_DEVICES.wrap(_count_gpus)
    private.CONTEXT_CONFIG.wrap(lambda config, context: _enforce(config(context)))
    private.SET_GROWTH.wrap(_set_growth)
    private.SET_VISIBLE.wrap(_set_visible)
    private.SET_LOGICAL.wrap(_set_logical)
    private.GET_LOGICAL.wrap(_get_logical)
    # Each of these opens the GPUs with a configuration of its own, and would take all of their memory.
    private.NEW_SESSION.wrap(_new_session)
    private.LIST_LOCAL_DEVICES.wrap(lambda list_devices, session_config=None: list_devices(_own(session_config)))
    private.MAKE_SERVER_DEF.wrap(_make_server_def)
    private.NEW_GRAPPLER_CLUSTER.wrap(_new_grappler_cluster)


def give_up_or_fall_back(problem: GpuUnavailable) -> None:
    if not state.plan.fallback_to_cpu:
        state.fail(problem)
    state.notice(f"warning: going on without the GPUs, as `fallback: cpu` allows: {problem.cause}", "fallback")


def _count_gpus(list_devices: Callable[..., None], context: Any, *args: Any, **kwargs: Any) -> None:
    global _cards
    if context._physical_devices is not None:
        list_devices(context, *args, **kwargs)
        return
    with contextlib.nullcontext() if visibility.cards else noise.expecting_no_gpu():
        list_devices(context, *args, **kwargs)
    gpus = context.list_physical_devices("GPU")
    wanted = visibility.cards
    # More than wanted: another library started CUDA before the script narrowed the list.
    _cards = (wanted if len(gpus) <= len(wanted) else state.plan.uuids)[: len(gpus)]
    if state.plan.growth:
        context._memory_growth_map.update(dict.fromkeys(gpus, True))
    if len(gpus) < len(wanted):
        problem = cuda.library_problem(cuda.tensorflow_site(), open_wheels=True) or cuda.start_problem()
        cause = f"TensorFlow sees {len(gpus)} of the job's {len(wanted)} GPU(s)"
        if state.plan.raises and not state.plan.fallback_to_cpu:
            context._physical_devices = None  # So that running the cell again fails again.
        give_up_or_fall_back(
            GpuUnavailable(f"{cause}: {problem.cause}", problem.fix)
            if problem
            else GpuUnavailable(cause, "run `tflaunch doctor --deep`")
        )


def _enforce(config: Any) -> Any:
    plan = state.plan
    # This variable beats every other setting, and is the only way to have growth under a limit.
    by_variable = os.environ.get(GROWTH_VARIABLE, str(plan.growth).lower()) == "true"
    if by_variable != plan.growth and _cards:
        outcome = "turns growth on" if by_variable else "is ignored: growth stays on, as the spec says"
        state.notice(f"{state.script_place()}: the script's {GROWTH_VARIABLE} {outcome}", "growth")
    growth = plan.growth or by_variable or _script_wants_growth or config.gpu_options.allow_growth
    visibility.real_putenv(GROWTH_VARIABLE, str(growth).lower())
    if plan.limits_mib and (allocator := os.environ.pop("TF_GPU_ALLOCATOR", None)):
        state.notice(f"{state.script_place()}: TF_GPU_ALLOCATOR={allocator} is ignored, as it would not keep the limit")
    if config.device_count.get("CPU", 1) == 1:
        config.device_count["CPU"] = plan.cpu_devices
    if plan.threads and not config.intra_op_parallelism_threads:
        config.intra_op_parallelism_threads = plan.threads
    if plan.threads and not config.inter_op_parallelism_threads:
        config.inter_op_parallelism_threads = max(plan.threads, 2)
    limits.apply(config, _cards)
    return config


def _own(config: Any) -> Any:
    """A copy of a configuration that the script made itself, held to the plan."""
    import tensorflow as tf

    default = private.CURRENT_CONTEXT.get()().config
    if config is None:
        return default
    if not isinstance(config, tf.compat.v1.ConfigProto):
        return config  # TensorFlow has the better error for this.
    copy = tf.compat.v1.ConfigProto()
    copy.CopyFrom(config)
    copy.allow_soft_placement |= bool(state.plan.soft_placement)
    copy.log_device_placement |= state.plan.log_placement
    return _enforce(copy)


def _new_session(
    new: Callable[..., None], session: Any, target: Any = "", graph: Any = None, config: Any = None
) -> None:
    new(session, target, graph, _own(config))


def _make_server_def(make: Callable[..., Any], *args: Any) -> Any:
    server = make(*args)
    server.default_session_config.CopyFrom(_own(server.default_session_config))
    return server


def _new_grappler_cluster(new: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    # It takes no configuration, but it shares the allocators of a runtime that has already started.
    private.CURRENT_CONTEXT.get()().ensure_initialized()
    new(*args, **kwargs)


def _set_growth(set_growth: Callable[..., None], context: Any, device: Any, enable: bool) -> None:
    global _script_wants_growth
    gpus = context.list_physical_devices("GPU")
    if device not in gpus:
        set_growth(context, device, enable)
    elif state.plan.growth and not enable:
        state.notice(f"{state.script_place()}: growth stays on, as the spec says (memory.growth)", "growth")
    elif enable and not state.plan.growth and not _script_wants_growth:
        late = context._context_handle is not None
        outcome = "asks for growth after the GPUs were opened" if late else "turns growth on, which the spec had off"
        state.notice(f"{state.script_place()}: the script {outcome}", "growth")
        _script_wants_growth = not late
        context._memory_growth_map.update(dict.fromkeys(gpus, _script_wants_growth))


def _unless_too_late(change: Callable[..., None], *args: Any) -> bool:
    try:
        change(*args)
    except RuntimeError:
        if not started_early:
            raise
        state.notice(f"{state.script_place()}: ignored, as `scope: script` has already set the devices up", "late")
        return False
    return True


def _set_visible(set_visible: Callable[..., None], context: Any, devices: Any, device_type: str | None = None) -> None:
    if _unless_too_late(set_visible, context, devices, device_type):
        kept = len(context.get_visible_devices("GPU"))
        if kept < len(_cards):
            place = state.script_place()
            state.notice(f"{place}: the script keeps {kept} of the job's {len(_cards)} GPU(s)", "visibility")


def _set_logical(set_logical: Callable[..., None], context: Any, device: Any, virtual_devices: Any) -> None:
    if _unless_too_late(set_logical, context, device, virtual_devices) and device.device_type == "GPU":
        # Said here, where the script's line is known. The limit itself is applied when the runtime starts.
        limits.for_card(_card_of(context, device), [part.memory_limit for part in virtual_devices])


def _get_logical(get_logical: Callable[..., Any], context: Any, dev: Any) -> Any:
    import tensorflow as tf

    own = get_logical(context, dev)
    if own is not None or dev.device_type != "GPU":
        return own
    return [tf.config.LogicalDeviceConfiguration(mib) for mib in limits.for_card(_card_of(context, dev), [])] or None


def _card_of(context: Any, device: Any) -> str:
    return _cards[int(context.list_physical_devices("GPU").index(device))]
