"""Prints the driver's version and its GPUs as the lines of a host file."""

import json
import sys

import pynvml as nvml

from tests.driver.questions import cards, or_default, slices_of


def line(handle, card, options):
    first = or_default(None, nvml.nvmlDeviceGetMemoryInfo, handle)
    second = or_default(None, nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2)
    reserved = second.reserved >> 20 if second else 0
    total, used = (first.total >> 20, max(0, (first.used >> 20) - reserved)) if first else (1, 0)
    capability = "{}.{}".format(*nvml.nvmlDeviceGetCudaComputeCapability(card))
    # Most cards have 128 cores to an SM. The simulator uses the count only to put the fastest card first.
    sms = or_default(128, nvml.nvmlDeviceGetNumGpuCores, card) // 128
    names = f"{nvml.nvmlDeviceGetName(handle)}|{nvml.nvmlDeviceGetUUID(handle)}"
    bus = nvml.nvmlDeviceGetPciInfo(card).bus
    return f"{names}|{total}|{used}|{capability}|{sms}|{bus:x}|reserved={reserved} {options}"


def lines():
    # In the order of their buses, which the simulator takes to be that of their indices.
    for card in sorted(cards(), key=lambda card: nvml.nvmlDeviceGetPciInfo(card).busId):
        mig = or_default([-1], nvml.nvmlDeviceGetMigMode, card)[0]
        mode = or_default(0, nvml.nvmlDeviceGetComputeMode, card)
        virtual = or_default(0, nvml.nvmlDeviceGetVirtualizationMode, card) == nvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU
        yield line(card, card, f"mig={mig} mode={mode} vgpu={virtual:d}")
        yield from (line(handle, card, f"slot={slot}") for slot, handle in slices_of(card).items())


try:
    nvml.nvmlInit()
    if not cards():
        sys.exit("test-driver: the driver lists no GPU")
    print(json.dumps({"driver": nvml.nvmlSystemGetDriverVersion(), "lines": list(lines())}))
except nvml.NVMLError as error:
    sys.exit(f"test-driver needs an NVIDIA driver that works, and NVML says: {error}")
