"""Which part of the job's plan each process of a test run gets."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tflaunch.protocol.handoff import Handoff

# What a process takes on a GPU outside its limit: the CUDA context, and the kernels that it has loaded.
CONTEXT_MIB = 600


def device_count(plan: Handoff) -> int:
    """What `@pytest.mark.gpus` counts: logical GPUs or, in their place, `runtime.cpu_devices`."""
    if plan.uuids:
        return len(plan.uuids) * plan.split
    return plan.cpu_devices if plan.cpu_devices > 1 else 0


def for_workers(plan: Handoff, workers: int) -> list[Handoff]:
    """All get the same, so that a test does not depend on its worker. GPUs that are left over stay idle."""
    if each := len(plan.uuids) // workers:
        return [_on(plan, plan.uuids[worker * each :][:each]) for worker in range(workers)]
    if not plan.uuids:
        return [plan] * workers
    sharers = math.ceil(workers / len(plan.uuids))
    rooms = [_room_mib(plan, uuid, sharers) for uuid in plan.uuids if uuid in {**plan.limits_mib, **plan.totals_mib}]
    limits = dict.fromkeys(plan.uuids, max(1, min(rooms) // sharers)) if rooms else {}
    shared = plan._replace(limits_mib=limits, booking=None)  # Together they keep to what the job has booked.
    return [_on(shared, [plan.uuids[worker % len(plan.uuids)]]) for worker in range(workers)]


def for_count(plan: Handoff, count: int) -> Handoff:
    """The first `count` devices. GPUs are all split alike, so with `memory.split` there may be a few more."""
    if not plan.uuids:
        return plan._replace(cpu_devices=count)
    gpus = math.ceil(count / plan.split)
    return _on(plan, plan.uuids[:gpus])._replace(split=math.ceil(count / gpus))


def _room_mib(plan: Handoff, uuid: str, sharers: int) -> int:
    """What one logical device's memory comes to, for all workers together."""
    if uuid in plan.limits_mib:
        return plan.limits_mib[uuid]
    return max(plan.totals_mib[uuid] - sharers * CONTEXT_MIB, plan.totals_mib[uuid] // 2)


def _on(plan: Handoff, uuids: Sequence[str]) -> Handoff:
    limits = {uuid: limit for uuid, limit in plan.limits_mib.items() if uuid in uuids}
    return plan._replace(uuids=list(uuids), limits_mib=limits)
