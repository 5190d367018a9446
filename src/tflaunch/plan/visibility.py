"""The outer limits on a job: a container's grant, CUDA_VISIBLE_DEVICES, and the run that it is nested in."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from tflaunch.host.model import Gpu, Host
from tflaunch.protocol.errors import GpuUnavailable
from tflaunch.protocol.handoff import VISIBLE_VARIABLE, cards_within, read_handoff


class Reach(Struct):
    """The host with its cards under the indices that a spec uses, and which of them the job may have."""

    host: Host
    local_indices: bool = False
    outside: dict[str, str] = {}
    order: list[str] = []
    notices: list[str] = []

    def keep_only(self, kept: Sequence[Gpu], reason: str) -> None:
        whole_cards = {gpu.index for gpu in kept if not gpu.is_slice}
        for device in self.host.devices:
            if device not in kept and device.index not in whole_cards:
                self.outside.setdefault(device.label, reason)


def find_reach(host: Host, environ: Mapping[str, str]) -> Reach:
    reach = apply_grant(host, environ)
    value = environ.get(VISIBLE_VARIABLE)
    if outer := read_handoff(environ):
        uuids = cards_within(value, outer.uuids)[0]
        kept = [device for uuid in uuids for device in reach.host.devices if device.uuid == uuid]
        reach.keep_only(kept, "outside the enclosing tflaunch run")
    elif value is not None:
        kept = cuda_visible(value, reach.host.gpus)
        reach.keep_only(kept, f"hidden by {VISIBLE_VARIABLE}={value!r}")
        unlike = len({gpu.name for gpu in host.gpus if gpu.name}) > 1
        if unlike and kept and "-" not in value and environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
            reach.notices.append(f"{VISIBLE_VARIABLE}={value} is read in nvidia-smi's order, not fastest first")
    else:
        kept = []
    reach.order = [device.label for device in kept]
    return reach


def cuda_visible(value: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """The devices that CUDA sees under this CUDA_VISIBLE_DEVICES, with `gpus` in its order."""
    entries = value.split(",")
    by_uuid = entries[0].startswith(("GPU-", "MIG-"))
    seen: list[Gpu] = []
    for entry in entries:
        if by_uuid:
            matches = with_uuid(entry, [device for gpu in gpus for device in (gpu, *gpu.slices)])
        else:
            number = re.match(r"\s*([+-]?[0-9]+)", entry)
            matches = [gpus[int(number[1])]] if number and 0 <= int(number[1]) < len(gpus) else []
        if len(matches) != 1:
            break
        if matches[0] in seen:
            return []
        seen += matches
    return seen


def with_uuid(prefix: str, devices: Sequence[Gpu]) -> list[Gpu]:
    if not prefix.startswith(("GPU-", "MIG-")):
        return []
    return [device for device in devices if device.uuid.startswith(prefix) or device.mig_instance == prefix]


def apply_grant(host: Host, environ: Mapping[str, str]) -> Reach:
    stated = environ.get("TFLAUNCH_GRANTED", "").strip()
    ids = [
        entry.strip().removeprefix("nvidia.com/gpu=")
        for entry in (stated or environ.get("NVIDIA_VISIBLE_DEVICES", "")).split(",")
    ]
    if ids == ["all"] or not host.gpus:
        return Reach(host)
    if renumbered := _as_whole_grant(host, ids):
        return renumbered
    if not stated:
        return Reach(host, local_indices=host.in_container)
    # More cards can be seen than were granted (WSL2, a privileged container), so the indices are already the host's.
    reach = Reach(host)
    named = [[d for d in host.devices if d.label == entry] or with_uuid(entry, host.devices) for entry in ids]
    if ids != ["none"] and any(len(matches) != 1 for matches in named):
        raise GpuUnavailable(
            f"TFLAUNCH_GRANTED={stated} does not fit the cards here:{listing(host)}",
            "make it list the host's ids of the GPUs that the container is given, or render the manifest again",
        )
    reach.keep_only([device for matches in named for device in matches], f"not in the grant ({stated})")
    return reach


def _as_whole_grant(host: Host, ids: list[str]) -> Reach | None:
    """The cards under the host's indices, if `ids` account for exactly what can be seen."""
    numbered = [entry for entry in ids if re.fullmatch(r"[0-9]+(:[0-9]+)?", entry)]
    by_uuid = [with_uuid(entry, host.devices) for entry in ids if entry not in numbered]
    if any(len(matches) != 1 for matches in by_uuid):
        return None
    named = [matches[0] for matches in by_uuid]
    slices_of: dict[int, list[int]] = {}
    for index, *slot in sorted({tuple(map(int, entry.split(":"))) for entry in numbered}):
        slices_of.setdefault(index, []).extend(slot)
    others = [gpu for gpu in host.gpus if all(device.index != gpu.index for device in named)]
    if len(others) != len(slices_of):
        return None
    # The runtime keeps bus order, whatever the order of the request.
    granted = dict(zip((gpu.index for gpu in others), slices_of.items(), strict=True))
    spare = (index for index in range(len(host.gpus) + len(granted)) if index not in slices_of)
    gpus = []
    for gpu in host.gpus:
        index, slots = granted.get(gpu.index) or (next(spare), [])
        if slots and len(slots) != len(gpu.slices):
            return None
        slices = [
            replace(part, index=index, slice_index=slots[place] if slots else part.slice_index)
            for place, part in enumerate(gpu.slices)
        ]
        gpus.append(replace(gpu, index=index, slices=tuple(slices)))
    reach = Reach(replace(host, gpus=tuple(gpus)), local_indices=bool(named))
    if any(device.is_slice for device in named) and not numbered:
        reach.keep_only(named, "not in the grant")
    return reach


def listing(host: Host, reasons: Mapping[str, str] | None = None) -> str:
    """One indented line for each card and slice, to end a message."""
    lines = []
    for device in host.devices:
        reason = (reasons or {}).get(device.label)
        lines.append(f"\n  {device.title} {device.uuid}".rstrip() + (f": {reason}" if reason else ""))
    return "".join(lines)
