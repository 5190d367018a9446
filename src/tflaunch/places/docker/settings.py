"""What a container gets from this machine and from `deploy`: folders, secrets, a user, GPUs and limits."""

from __future__ import annotations

import contextlib
import math
import os
import re
from pathlib import Path
from typing import Any

from docker import DockerClient
from docker.types import Mount
from msgspec.structs import replace

from tflaunch.launch.target import Target
from tflaunch.places.docker.gpus import engine_gpus
from tflaunch.plan.model import Plan
from tflaunch.protocol.errors import SpecError, UsageError
from tflaunch.protocol.files import expand_path
from tflaunch.protocol.project import APP, find_project
from tflaunch.render.workload import KEPT_FOLDERS, Workload
from tflaunch.spec.deploy_kinds import HOST_VARIABLE, Volume
from tflaunch.spec.report import RECORDS

# A folder of the host mounted at one of these would hide what the image needs to start.
SYSTEM_FOLDERS = ("/", "/bin", "/dev", "/etc", "/lib", "/opt", "/opt/venv", "/proc", "/sys", "/usr", "/usr/local")


def secrets_for(job: Workload) -> dict[str, str]:
    for secret in job.deploy.secrets:
        if not os.environ.get(secret.env):
            raise job.refusal("deploy.secrets", f"{secret.env} is not set", "export it in this shell")
    return {secret.env: os.environ[secret.env] for secret in job.deploy.secrets}


def volumes_of(job: Workload) -> list[Volume]:
    def value_of(variable: re.Match[str]) -> str:
        if not os.environ.get(variable[1]):
            raise job.refusal("deploy.volumes", f"{variable[1]} is not set", "export it in this shell")
        return os.environ[variable[1]]

    return [
        replace(volume, host=HOST_VARIABLE.sub(value_of, volume.host or "")) if volume.expand else volume
        for volume in job.host_volumes(named=True, expanded=True)
    ]


def resolve_path(job: Workload, written: str) -> str:
    """A path that means the same in the container, where HOME differs and a link may lead out of the mounts."""
    path = Path(expand_path(written))
    on_volume = any(path.is_relative_to(volume.path) for volume in volumes_of(job))
    return str(path) if on_volume else os.path.realpath(path)


def resolve_spec_paths(job: Workload) -> None:
    for key in (*KEPT_FOLDERS, *RECORDS):
        section, name = key.split(".")
        if written := job.spec.path(key):
            job.change(section, **{name: resolve_path(job, written)})


def move_off_volumes(job: Workload) -> None:
    """Name the paths that the launcher itself uses as this machine does, where the spec gives a volume's path."""
    for key in ("checkpoint.dir", "report.dir", *RECORDS):
        section, name = key.split(".")
        path = Path(job.spec.path(key) or "")
        if holders := [volume for volume in volumes_of(job) if path.is_relative_to(volume.path)]:
            volume = max(holders, key=lambda volume: len(volume.path))
            if volume.volume:
                raise job.refusal(key, f"{path} is on a named volume", "choose a folder of this machine")
            if volume.read_only and name == "dir":
                raise job.refusal(key, f"{path} is on a read-only volume", "choose a folder that can be written")
            job.change(section, **{name: str(job.host_path(volume.host or "") / path.relative_to(volume.path))})


def mounts_for(job: Workload, target: Target, trace: str | None) -> list[Mount]:
    """Folders keep their paths, so that arguments and tracebacks mean the same on both sides."""
    spec, here = job.spec, Path.cwd()
    volumes = volumes_of(job)
    # A script that is not here may be the image's own.
    script = target.script if target.script and target.script.exists() else None
    code = (os.path.abspath(script.parent), script.parent.resolve(), script.resolve().parent) if script else ()
    written = [Path(f) for f in (spec.checkpoint.dir, spec.report.dir, spec.runtime.cache, trace) if f]
    read = [Path(p) for p in (*code, *map(spec.path, RECORDS)) if p]
    mounts: dict[str, Mount] = {}
    for path in (here, *written, *read):
        if any(path.is_relative_to(covered) for covered in (*mounts, *(v.path for v in volumes))):
            continue
        if str(path) in SYSTEM_FOLDERS:
            raise UsageError(f"mounting {path} would hide the image's own", "work in a folder of the project's own")
        try:
            path.mkdir(parents=True, exist_ok=True) if path in written else path.stat()
        except OSError as error:
            raise SpecError(f"cannot mount {path}: {error.strerror}") from None
        mounts[str(path)] = Mount(str(path), str(path), type="bind", read_only=path not in (here, *written))
    for volume in volumes:
        if not volume.host:
            mounts[volume.path] = Mount(volume.path, volume.volume, read_only=volume.read_only)
            continue
        source = job.host_path(volume.host)
        if not source.exists():
            raise job.refusal("deploy.volumes", f"{source} does not exist", "make it, or correct the path")
        mounts[volume.path] = Mount(volume.path, str(source), type="bind", read_only=volume.read_only)
    _make_mount_points({Path(path): mount for path, mount in mounts.items()})
    return list(mounts.values())


def _make_mount_points(mounts: dict[Path, Mount]) -> None:
    """For a mount within another. The engine would make it as root, and cannot where the outer one is read-only."""
    for path, inner in mounts.items():
        outer = next((parent for parent in path.parents if parent in mounts), None)
        if outer and not mounts[outer]["ReadOnly"] and mounts[outer]["Type"] == "bind":
            point = mounts[outer]["Source"] / path.relative_to(outer)
            with contextlib.suppress(OSError):
                point.parent.mkdir(parents=True, exist_ok=True)
                is_folder = inner["Type"] == "volume" or os.path.isdir(inner["Source"])
                point.mkdir() if is_folder else point.touch(exist_ok=False)


def with_mount(mounts: list[Mount], path: str) -> list[Mount]:
    """`mounts`, with that path of this machine writable at the same place."""
    return [*(mount for mount in mounts if mount["Target"] != path), Mount(path, path, type="bind")]


def project_of(job: Workload, target: Target) -> str | None:
    """The project that the script, the spec, the working folder or else an argument lies in."""
    paths = [target.script, job.loaded.source, os.getcwd(), *target.arguments]
    return find_project(*(str(path) for path in paths if path and os.path.exists(path)))


def with_project(mounts: list[Mount], project: str) -> list[Mount]:
    """`mounts`, with the whole project: at its own path, and over the image's copy."""
    by_path = {Path(mount["Target"]): mount for mount in mounts}
    if not any(map(Path(project).is_relative_to, by_path)):
        by_path[Path(project)] = Mount(project, project, type="bind")
    by_path.setdefault(Path(APP), Mount(APP, project, type="bind"))
    _make_mount_points(by_path)
    return list(by_path.values())


def identity_for(job: Workload, client: DockerClient) -> dict[str, Any]:
    # Podman applies SELinux by default, which would keep the job from its folders and the GPUs' device files.
    access = {"security_opt": ["label=disable"]} if engine_gpus(client).podman else {}
    if job.deploy.user:
        return access | {"user": job.deploy.user}
    # A rootless engine maps the container's root to the caller.
    if "name=rootless" in (client.info().get("SecurityOptions") or ()):
        return access | {"user": "0:0"}
    return access | {"user": f"{os.getuid()}:{os.getgid()}", "group_add": list(map(str, os.getgroups()))}


def gpus_and_limits(job: Workload, plan: Plan, client: DockerClient) -> dict[str, Any]:
    deploy = job.deploy
    return {
        "device_requests": [engine_gpus(client).request(plan.gpus)] if plan.gpus else [],
        "nano_cpus": deploy.cpus and math.ceil(deploy.cpus * 1e9),
        "mem_limit": deploy.memory and deploy.memory << 20,
    }


def ports_and_shared_memory(job: Workload, plan: Plan) -> dict[str, Any]:
    ports: dict[int, list[tuple[str, int]]] = {}
    for port in job.deploy.ports:
        ports.setdefault(port.target, []).append((port.address, port.published))
    return {"ports": ports, "shm_size": job.shm_mib_for(len(plan.gpus)) << 20}
