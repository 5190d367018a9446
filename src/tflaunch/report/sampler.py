"""Reads the cards while a job runs. A process of its own, so that a driver that hangs or crashes takes nothing else.

Usage: sampler UUID... It prints a JSON line for each round of readings, until its parent ends.
"""

from __future__ import annotations

import os
import sys
import time

import msgspec
from msgspec import Struct

from tflaunch.host.faults import nvml_fault
from tflaunch.host.processes import descends_from, die_with_parent
from tflaunch.protocol import nvml_calls as nvml
from tflaunch.protocol.nvml_calls import optional

INTERVAL_S = 0.25


class Reading(Struct, frozen=True):
    memory_mib: int | None = None
    utilization: int | None = None
    job_memory_mib: int | None = None
    fault: str | None = None


def read_card(uuid: str, supervisor: int) -> Reading:
    try:
        handle = nvml.handle("DeviceGetHandleByUUID", uuid.encode())
        memory = optional(nvml.memory, handle)
        percent = optional(nvml.utilization, handle)
        processes = optional(nvml.processes, "Compute", handle) or {}
    except nvml.NvmlError as error:
        return Reading(fault=nvml_fault(error.code).cause)
    own = [size for pid, size in processes.items() if descends_from(pid, supervisor)]
    job_mib = sum(filter(None, own)) if own and None not in own else None
    return Reading(memory.used if memory else None, percent, job_mib)


def main(uuids: list[str]) -> None:
    die_with_parent()
    supervisor = os.getppid()
    with nvml.session():
        while True:
            print(msgspec.json.encode([read_card(uuid, supervisor) for uuid in uuids]).decode(), flush=True)
            time.sleep(INTERVAL_S)


if __name__ == "__main__":
    main(sys.argv[1:])
