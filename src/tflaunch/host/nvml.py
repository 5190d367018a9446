"""Reading the cards through NVML, which opens no CUDA context."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import pynvml
from msgspec.structs import replace

from tflaunch.host import faults
from tflaunch.host.model import Gpu, Host, Link

MIB = 1 << 20
P2P_NVLINK = 2
COMPUTE_MODES: dict[int, Literal["prohibited", "exclusive_process"]] = {2: "prohibited", 3: "exclusive_process"}
LINK_KINDS: dict[int, Literal["switch", "switches", "bridge", "numa"]] = {
    0: "switch",
    10: "switch",
    20: "switches",
    30: "bridge",
    40: "numa",
}
# These say that one figure is not to be had here (WSL2, a MIG parent, an older driver), not that the card is broken.
NO_ANSWER = {
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
}


def read_driver(*, links: bool, utilization: bool) -> Host | None:
    """The driver and its cards, or None where there is no NVML library."""
    try:
        with session():
            version = pynvml.nvmlSystemGetDriverVersion()
            cuda = optional(pynvml.nvmlSystemGetCudaDriverVersion)
            gpus = tuple(_read_card(index, utilization) for index in range(pynvml.nvmlDeviceGetCount()))
            return Host(
                gpus=gpus,
                driver_version=version,
                cuda_version=cuda and f"{cuda // 1000}.{cuda % 1000 // 10}",
                links=tuple(_read_links(gpus)) if links else (),
            )
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return None
        return Host(gpus=(), fault=faults.nvml_fault(error.value))


@contextlib.contextmanager
def session() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def optional(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in NO_ANSWER:
            return None
        raise


def _read_card(index: int, utilization: bool) -> Gpu:
    gpu = Gpu(index=index)
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        gpu = replace(gpu, uuid=pynvml.nvmlDeviceGetUUID(handle))
        gpu = replace(gpu, name=optional(pynvml.nvmlDeviceGetName, handle) or "")
        capability = optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
        mig_mode = optional(pynvml.nvmlDeviceGetMigMode, handle)
        rates = _utilization(handle) if utilization else None
        gpu = replace(
            _with_memory(gpu, handle),
            compute_capability=capability and "{}.{}".format(*capability),
            compute_mode=COMPUTE_MODES.get(optional(pynvml.nvmlDeviceGetComputeMode, handle), "default"),
            mig_enabled=bool(mig_mode and mig_mode[0]),
            utilization=rates and rates.gpu,
        )
        if gpu.mig_enabled:
            gpu = replace(gpu, slices=tuple(_read_slices(gpu, handle)))
    except pynvml.NVMLError as error:
        return replace(gpu, fault=faults.nvml_fault(error.value))
    if gpu.compute_mode == "prohibited":
        return replace(gpu, fault=faults.COMPUTE_PROHIBITED)
    return gpu


def _utilization(handle: Any) -> Any:
    # A run never asks for this, so its failure must not mark a card that a run would use.
    with contextlib.suppress(pynvml.NVMLError):
        return pynvml.nvmlDeviceGetUtilizationRates(handle)
    return None


def _with_memory(gpu: Gpu, handle: Any) -> Gpu:
    memory = optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    if memory is None:
        return gpu
    return replace(gpu, memory_total_mib=memory.total // MIB, memory_free_mib=memory.free // MIB)


def _read_slices(parent: Gpu, parent_handle: Any) -> Iterator[Gpu]:
    slots = range(optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, parent_handle) or 0)
    for slot in slots:
        handle = optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, parent_handle, slot)
        if handle is None:
            continue
        name = optional(pynvml.nvmlDeviceGetName, handle) or parent.name
        instance = [
            optional(query, handle)
            for query in (pynvml.nvmlDeviceGetGpuInstanceId, pynvml.nvmlDeviceGetComputeInstanceId)
        ]
        mig_slice = Gpu(
            index=parent.index,
            slice_index=slot,
            uuid=pynvml.nvmlDeviceGetUUID(handle),
            name=name,
            compute_capability=parent.compute_capability,
            mig_profile=name.partition(" MIG ")[2].lower() or None,
            mig_instance=None if None in instance else "MIG-{}/{}/{}".format(parent.uuid, *instance),
        )
        yield _with_memory(mig_slice, handle)


def _read_links(gpus: tuple[Gpu, ...]) -> Iterator[Link]:
    handles = {}
    for gpu in gpus:
        if not gpu.fault and not gpu.mig_enabled:
            with contextlib.suppress(pynvml.NVMLError):
                handles[gpu.uuid] = pynvml.nvmlDeviceGetHandleByIndex(gpu.index)
    for first, second in itertools.combinations(handles, 2):
        if _ask(pynvml.nvmlDeviceGetP2PStatus, handles[first], handles[second], P2P_NVLINK) == 0:
            yield Link(first, second, "nvlink")
        elif kind := LINK_KINDS.get(_ask(pynvml.nvmlDeviceGetTopologyCommonAncestor, handles[first], handles[second])):
            yield Link(first, second, kind)


def _ask(query: Callable[..., int], *arguments: Any) -> int:
    """An answer about topology, or -1: it only breaks ties, so no failure here matters."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return -1
