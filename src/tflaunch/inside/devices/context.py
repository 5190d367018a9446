"""Enforces the device and memory settings, wherever TensorFlow is about to open a device."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tflaunch.inside.compat import tensorflow as compat
from tflaunch.inside.compat.protocols import Config, Context, Device
from tflaunch.inside.devices import limits, visibility
from tflaunch.inside.devices.presence import COUNT_GPUS
from tflaunch.inside.job import Job, PlannedStrategy
from tflaunch.inside.notices import script_place
from tflaunch.inside.patches import Feature, Patch
from tflaunch.protocol.handoff import GROWTH_VARIABLE


class _ScriptsGrowth:
    """What the script last passed to `set_memory_growth`, and where."""

    enabled: bool | None = None
    place = ""
    shown = False


def _enforce(job: Job, config: Config) -> Config:
    plan, gpus = job.plan, job.tensorflow_gpus or []
    if gpus:
        # This variable beats every other setting, and is the only way to have growth under a limit.
        visibility.real_putenv(GROWTH_VARIABLE, str(_grows(job) or config.gpu_options.allow_growth).lower())
    if plan.limits_mib and (allocator := os.environ.pop("TF_GPU_ALLOCATOR", None)):
        job.notice(
            f"{script_place()}: TF_GPU_ALLOCATOR={allocator} is ignored, because that allocator does not enforce "
            "memory.limit"
        )
    if config.device_count.get("CPU", 1) == 1:
        config.device_count["CPU"] = plan.cpu_devices
    if plan.threads and not config.intra_op_parallelism_threads:
        config.intra_op_parallelism_threads = plan.threads
    if plan.threads and not config.inter_op_parallelism_threads:
        config.inter_op_parallelism_threads = max(plan.threads, 2)
    if job.under_pytest or plan.strategy in ("mirrored", "multi_worker"):
        # By default a tensor keeps up to 128 MiB more of its block. That would blur a test's figures, and lock up the
        # room that a replica needs for its next batch and its packed gradients.
        config.gpu_options.experimental.internal_fragmentation_fraction = 1e-6
    limits.apply(job, config, gpus)
    return config


def _grows(job: Job) -> bool:
    planned, script = job.plan.growth, job.state(_ScriptsGrowth)
    by_variable = os.environ.get(GROWTH_VARIABLE, str(planned).lower()) == "true"
    if by_variable != planned:
        outcome = (
            "turns memory growth on"
            if by_variable
            else "is ignored: memory growth stays on; set `memory.growth: false` to turn it off"
        )
        job.notice(f"{script_place()}: the script's {GROWTH_VARIABLE} {outcome}", "growth")
    if script.enabled and not planned:
        job.notice(
            f"{script.place}: the script turns memory growth on, although the spec has `memory.growth: false`", "growth"
        )
    return planned or by_variable or bool(script.enabled)


def _context_config(job: Job, config: Callable[[Context], Config], context: Context) -> Config:
    return _enforce(job, config(context))


def _enforced_copy(job: Job, config: Config | None) -> Config:
    """A copy of a configuration that the script made itself, held to the plan."""
    default = compat.current_context().config
    if config is None:
        return default
    if not isinstance(config, tf.compat.v1.ConfigProto):
        return config  # TensorFlow has the better error for this.
    copy = tf.compat.v1.ConfigProto()
    copy.CopyFrom(config)
    copy.allow_soft_placement |= bool(job.plan.soft_placement)
    copy.log_device_placement |= job.plan.log_placement
    return _enforce(job, copy)


def _new_session(
    job: Job, new: Callable[..., None], session: object, target: str, graph: object, config: Config
) -> None:
    new(session, target, graph, _enforced_copy(job, config))


def _list_local_devices(job: Job, list_devices: Callable[[Config], object], config: Config | None) -> object:
    return list_devices(_enforced_copy(job, config))


def _make_server_def(job: Job, make: Callable[[], Any]) -> object:
    server = make()
    server.default_session_config.CopyFrom(_enforced_copy(job, server.default_session_config))
    return server


def _new_grappler_cluster(job: Job, new: Callable[[object], None], cluster: object) -> None:
    # It takes no configuration, but it shares the allocators of a runtime that has already started.
    compat.current_context().ensure_initialized()
    new(cluster)


def _show_planned_growth(job: Job, list_devices: Callable[[Context], None], context: Context) -> None:
    list_devices(context)
    script = job.state(_ScriptsGrowth)
    if job.plan.growth and not script.shown:
        script.shown = True
        compat.show_growth(context, compat.physical_gpus(context), True)


def _set_growth(job: Job, set_growth: Callable[..., None], context: Context, device: Device, enable: bool) -> None:
    """As TensorFlow's, but for all of the GPUs at once, under a limit too, and never against the spec's growth."""
    gpus, script = context.list_physical_devices("GPU"), job.state(_ScriptsGrowth)
    if device not in gpus:
        set_growth(context, device, enable)
    elif not compat.has_started(context):
        script.enabled, script.place = enable, script_place()
        compat.show_growth(context, gpus, job.plan.growth or enable)
        if job.plan.growth and not enable:
            job.notice(f"{script.place}: memory growth stays on; set `memory.growth: false` to turn it off", "growth")
    elif enable not in (script.enabled, job.plan.growth or bool(script.enabled)):
        _unless_too_late(job, set_growth, context, device, enable)


def _unless_too_late(job: Job, change: Callable[..., None], *args: object) -> bool:
    try:
        change(*args)
    except RuntimeError:
        if job.strategies.stage is not PlannedStrategy.ENTERED:
            raise
        job.notice(
            f"{script_place()}: this call is ignored, because `strategy.scope: script` has already set up the devices",
            "late",
        )
        return False
    return True


def _set_visible(job: Job, set_visible: Callable[..., None], context: Context, devices: object) -> None:
    if _unless_too_late(job, set_visible, context, devices):
        kept, gpus = len(context.get_visible_devices("GPU")), len(job.tensorflow_gpus or [])
        if kept < gpus:
            job.notice(f"{script_place()}: the script keeps {kept} of the job's {gpus} GPU(s)", "visibility")


def _set_logical(job: Job, change: Callable[..., None], context: Context, device: Device, parts: Sequence[Any]) -> None:
    if _unless_too_late(job, change, context, device, parts) and device.device_type == "GPU":
        # Said here, where the script's line is known. The limit itself is applied when the runtime starts.
        limits.for_gpu(job, _uuid_of(job, context, device), [part.memory_limit for part in parts])


def _get_logical(job: Job, get_logical: Callable[..., object], context: Context, device: Device) -> object:
    own = get_logical(context, device)
    if own is not None or device.device_type != "GPU":
        return own
    return (
        list(map(tf.config.LogicalDeviceConfiguration, limits.for_gpu(job, _uuid_of(job, context, device), []))) or None
    )


def _uuid_of(job: Job, context: Context, device: Device) -> str:
    position = context.list_physical_devices("GPU").index(device)
    return "".join((job.tensorflow_gpus or [])[position : position + 1])


def _count_cpus(job: Job, start_runtime: Callable[[Context], None], context: Context) -> None:
    was_running = compat.has_started(context)
    start_runtime(context)
    if not was_running and len(context.list_logical_devices("CPU")) == 1:
        job.notice("warning: runtime.cpu_devices is not applied: this build of TensorFlow ignored it, and made one CPU")


_CONFIGURATIONS = (
    COUNT_GPUS,
    Patch(compat.CONTEXT_CONFIG, _context_config),
    # Each of these opens the devices with a configuration of its own, and would take all of a GPU's memory.
    Patch(compat.NEW_SESSION, _new_session),
    Patch(compat.LIST_LOCAL_DEVICES, _list_local_devices),
    Patch(compat.MAKE_SERVER_DEF, _make_server_def),
    Patch(compat.NEW_GRAPPLER_CLUSTER, _new_grappler_cluster),
)
_CONTEXT = (compat.CURRENT_CONTEXT, compat.PHYSICAL_DEVICES)
_SCRIPTS_SET_UP = (Patch(compat.SET_VISIBLE, _set_visible), Patch(compat.SET_LOGICAL, _set_logical))
GROWTH = Feature(
    "limiting the script's own device set-up to the spec",
    lambda plan: plan.uuids or plan.threads or plan.soft_placement or plan.log_placement or plan.scope == "script",
    (
        *_CONFIGURATIONS,
        *_SCRIPTS_SET_UP,
        Patch(compat.LIST_PHYSICAL_DEVICES, _show_planned_growth),
        Patch(compat.SET_GROWTH, _set_growth),
    ),
    (*_CONTEXT, compat.GROWTH_BY_DEVICE, compat.RUNTIME_HANDLE),
    # Growth and threads still reach TensorFlow through the environment.
    required=lambda plan: False,
)
LIMITS = Feature(
    "memory.limit",
    lambda plan: plan.limits_mib,
    (*_CONFIGURATIONS, *_SCRIPTS_SET_UP, Patch(compat.GET_LOGICAL, _get_logical)),
    _CONTEXT,
)
CPU_DEVICES = Feature(
    "runtime.cpu_devices",
    lambda plan: plan.cpu_devices > 1,
    (*_CONFIGURATIONS, Patch(compat.START_RUNTIME, _count_cpus)),
    (*_CONTEXT, compat.RUNTIME_HANDLE),
)
