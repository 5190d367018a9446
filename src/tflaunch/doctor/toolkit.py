"""Whether this host can give GPUs to containers: the NVIDIA Container Toolkit, CDI, and the engine."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
import yaml
from msgspec import Struct

from tflaunch.doctor.facts import Facts
from tflaunch.doctor.finding import Finding, ok, unchecked, warning
from tflaunch.doctor.isolation import isolated
from tflaunch.host.isolation import NoAnswer
from tflaunch.host.model import Host

HOOK = "nvidia-container-runtime-hook"
CDI_FOLDERS = ("/etc/cdi", "/var/run/cdi")
CDI_KIND = "nvidia.com/gpu"
TOOLKIT_STEPS = (
    "install the package nvidia-container-toolkit, then run "
    "`sudo nvidia-ctk runtime configure --runtime=docker` and `sudo systemctl restart docker`"
)


class _Mount(Struct, rename="camel"):
    host_path: str


class _Edits(Struct):
    mounts: list[_Mount] = []


class _Device(Struct):
    name: str


class _CdiSpec(Struct, rename="camel"):
    devices: list[_Device]
    container_edits: _Edits = msgspec.field(default_factory=_Edits)


def check_toolkit(facts: Facts) -> Iterator[Finding]:
    def installed(program: str) -> str | None:
        return shutil.which(program, path=facts.environ.get("PATH"))

    docker = installed("dockerd") or (not facts.host.in_container and installed("docker"))
    podman = installed("podman")
    if not (docker or podman):
        where = "run doctor on the host for that" if facts.host.in_container else "there is no Docker or Podman here"
        yield unchecked("toolkit", f"the container toolkit and CDI: {where}")
    elif not facts.host.gpus:
        yield unchecked("toolkit", "the container toolkit and CDI: there is no GPU to grant")
    else:
        cdi = [finding for path in _cdi_files() if (finding := _check_cdi(path, facts.host))]
        yield from cdi
        if hook := installed(HOOK):
            yield ok("toolkit", f"the container toolkit is at {hook}")
        elif docker and not cdi:
            cause = 'the NVIDIA Container Toolkit is missing, so `--gpus` fails with "could not select device driver"'
            yield warning("toolkit_missing", cause, TOOLKIT_STEPS)
        if podman and not cdi:
            cause = f"there is no CDI spec for {CDI_KIND}, so Podman cannot grant a GPU"
            yield warning("cdi_missing", cause, f"with nvidia-container-toolkit, {_generate('/etc/cdi/nvidia.yaml')}")

    # Opening the usual socket can start a socket-activated engine, so only one that the user names is asked.
    if facts.environ.get("DOCKER_HOST"):
        yield _check_engine(facts)
    elif docker:
        yield unchecked("engine", "whether the Docker engine answers", "name it in DOCKER_HOST to have it asked")


def _generate(path: Path | str) -> str:
    return f"run `sudo nvidia-ctk cdi generate --output={path}`"


def _cdi_files() -> list[Path]:
    return [
        path for folder in CDI_FOLDERS for kind in ("yaml", "json") for path in sorted(Path(folder).glob(f"*.{kind}"))
    ]


def _check_cdi(path: Path, host: Host) -> Finding | None:
    try:
        data = path.read_bytes()
        if not re.search(rf"""kind"?:\s*["']?{CDI_KIND}\b""".encode(), data):
            return None
        spec = (msgspec.json if path.suffix == ".json" else msgspec.yaml).decode(data, type=_CdiSpec)
    except OSError as problem:
        return unchecked("cdi", f"the CDI spec {path}: {problem.strerror}")
    except (ValueError, yaml.YAMLError) as problem:
        return warning(
            "cdi_invalid", f"{path} is not a valid CDI spec: {str(problem).splitlines()[0]}", _generate(path)
        )
    if gone := [mount.host_path for mount in spec.container_edits.mounts if not os.path.exists(mount.host_path)]:
        cause = f"{path} mounts {gone[0]}, which is gone, as after a driver upgrade; containers will not start"
        return warning("cdi_stale_driver", cause, _generate(path))
    listed = {device.name for device in spec.devices if device.name.startswith(("GPU-", "MIG-"))}
    present = {gpu.uuid for gpu in host.devices if not gpu.mig_enabled}
    if listed and (differing := sorted(listed ^ present)) and not any(gpu.fault for gpu in host.gpus):
        cause = f"{path} was made for other cards or MIG slices than are here now ({differing[0]})"
        return warning("cdi_stale_devices", cause, _generate(path))
    return ok("cdi", f"the CDI spec {path} fits this driver and these cards")


def _check_engine(facts: Facts) -> Finding:
    finding = isolated(lambda: _ask_engine(facts.environ), facts.timeout)
    if isinstance(finding, NoAnswer):
        return warning("engine_hangs", f"the engine at {facts.environ['DOCKER_HOST']} {finding.what}", "restart it")
    return finding


def _ask_engine(environ: Mapping[str, str]) -> Finding:
    import docker

    subject = f"the engine at {environ['DOCKER_HOST']}"
    try:
        info = docker.from_env(environment=environ).info()
    except (docker.errors.DockerException, OSError) as problem:
        if "Permission denied" in str(problem):
            return warning(
                "engine_refuses", f"{subject} refuses this user", "join the `docker` group, and log in again"
            )
        return warning("engine_unreachable", f"{subject} does not answer ({problem})", "start it, or mend DOCKER_HOST")
    runtimes = ", ".join(sorted(info.get("Runtimes") or {})) or "none"
    return ok("engine", f"{subject} is version {info.get('ServerVersion')}, with the runtimes {runtimes}")
