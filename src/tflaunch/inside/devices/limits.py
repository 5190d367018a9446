"""Memory limits: the spec's or the script's, whichever is lower."""

from __future__ import annotations

from tflaunch.inside.compat.protocols import Config
from tflaunch.inside.devices import booking
from tflaunch.inside.job import Job
from tflaunch.inside.notices import script_place


def for_gpu(job: Job, uuid: str, own_mib: list[float]) -> list[float]:
    """The MiB of each logical device on a GPU, given those that the script asked for. Empty means no limit."""
    limit = job.plan.limits_mib.get(uuid)
    if limit is None:
        return own_mib
    if not own_mib:
        return [limit] * job.plan.split
    allowed, asked = limit * job.plan.split, sum(own_mib)
    if asked != allowed:
        job.notice(
            f"{script_place()}: the script asks for {asked:.0f} MiB of a GPU and the spec allows {allowed} MiB; the "
            "lower limit applies",
            "limit",
        )
    return own_mib if asked <= allowed else [mib * allowed // asked for mib in own_mib]


def apply(job: Job, config: Config, gpus: list[str]) -> None:
    """Put the limits into a ConfigProto. `gpus` are the UUIDs of TensorFlow's physical GPUs."""
    options = config.gpu_options
    positions = [int(entry) for entry in options.visible_device_list.split(",") if entry] or range(len(gpus))
    logical = options.experimental.virtual_devices
    positions = positions[: len(logical) or config.device_count.get("GPU", len(positions))]
    if not positions or not job.plan.limits_mib or max(positions) >= len(gpus):
        return
    options.visible_device_list = ",".join(map(str, positions))
    for order, position in enumerate(positions):
        device = logical[order] if order < len(logical) else logical.add()
        uuid = gpus[position]
        share = options.per_process_gpu_memory_fraction * job.plan.totals_mib.get(uuid, 0)
        own = list(device.memory_limit_mb) or ([share // job.plan.split] * job.plan.split if share else [])
        device.memory_limit_mb[:] = for_gpu(job, uuid, own)
    sizes = {gpus[position]: int(sum(device.memory_limit_mb)) for position, device in zip(positions, logical)}
    booking.book(job, {uuid: mib for uuid, mib in sizes.items() if uuid in job.plan.limits_mib})
    options.per_process_gpu_memory_fraction = 0
    config.device_count["GPU"] = sum(len(device.memory_limit_mb) or 1 for device in logical)
