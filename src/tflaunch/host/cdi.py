"""The CDI specs on this machine, from which Podman and newer Docker engines give GPUs to containers."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

import msgspec
import yaml
from msgspec import Struct

FOLDERS = ("/etc/cdi", "/var/run/cdi")
KIND = "nvidia.com/gpu"
USUAL_FILE = "/etc/cdi/nvidia.yaml"
# What Docker runs for `--gpus` where it does not use CDI.
HOOK = "nvidia-container-runtime-hook"


class _Mount(Struct, rename="camel"):
    host_path: str


class _Edits(Struct):
    mounts: list[_Mount] = []


class _Device(Struct):
    name: str


class CdiSpec(Struct, rename="camel"):
    devices: list[_Device]
    container_edits: _Edits = msgspec.field(default_factory=_Edits)


def spec_files(folders: Iterable[str] = FOLDERS) -> list[Path]:
    return [path for folder in folders for kind in ("yaml", "json") for path in sorted(Path(folder).glob(f"*.{kind}"))]


def read_spec(path: Path) -> CdiSpec | None:
    """None if it is for another kind of device."""
    data = path.read_bytes()
    if not re.search(rf"""kind"?:\s*["']?{KIND}\b""".encode(), data):
        return None
    spec: CdiSpec = (msgspec.json if path.suffix == ".json" else msgspec.yaml).decode(data, type=CdiSpec)
    return spec


def listed_gpus(folders: Iterable[str]) -> set[str]:
    """Their full names. Like an engine, this passes over a file that it cannot read."""
    names = set()
    for path in spec_files(folders):
        with contextlib.suppress(OSError, ValueError, yaml.YAMLError):
            spec = read_spec(path)
            names |= {f"{KIND}={device.name}" for device in (spec.devices if spec else ())}
    return names


def how_to_generate(path: Path | str = USUAL_FILE) -> str:
    return f"run `sudo nvidia-ctk cdi generate --output={path}`"
