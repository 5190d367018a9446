"""Reads the cards while a job runs. A process of its own, so that a driver that hangs or crashes takes nothing else.

Usage: sampler UUID... It prints a JSON line for each round of readings, until its parent ends.
"""

from __future__ import annotations

import os
import sys
import time

import msgspec
import pynvml
from msgspec import Struct

from tflaunch.host.faults import nvml_fault
from tflaunch.host.nvml import MIB, optional
from tflaunch.host.processes import descends_from, die_with_parent

INTERVAL_S = 0.25


class Reading(Struct, frozen=True):
    memory_mib: int | None = None
    utilization: int | None = None
    job_memory_mib: int | None = None
    fault: str | None = None


def read_card(uuid: str, supervisor: int) -> Reading:
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        memory = optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
        rates = optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
        processes = optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    except pynvml.NVMLError as error:
        return Reading(fault=nvml_fault(error.value).cause)
    own = [each.usedGpuMemory for each in processes if descends_from(each.pid, supervisor)]
    job_mib = sum(own) // MIB if own and None not in own else None
    return Reading(memory and memory.used // MIB, rates and rates.gpu, job_mib)


def main(uuids: list[str]) -> None:
    die_with_parent()
    supervisor = os.getppid()
    pynvml.nvmlInit()
    while True:
        print(msgspec.json.encode([read_card(uuid, supervisor) for uuid in uuids]).decode(), flush=True)
        time.sleep(INTERVAL_S)


if __name__ == "__main__":
    main(sys.argv[1:])
