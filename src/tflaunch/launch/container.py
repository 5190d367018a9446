"""`run --image`: choose and lease the cards on this machine, then run the job in a container that has only those."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

from docker.types import DeviceRequest, Mount
from msgspec.structs import replace

from tflaunch.host.leases import inherited_tokens, lease_folder
from tflaunch.launch.acquire import acquire
from tflaunch.launch.container_process import run_container
from tflaunch.launch.engine import connect, engine_errors, ensure_image
from tflaunch.launch.target import Target
from tflaunch.plan.model import Plan
from tflaunch.protocol.errors import SpecError, UsageError
from tflaunch.protocol.files import expand_path
from tflaunch.protocol.messages import say
from tflaunch.render.workload import KEPT_FOLDERS, Workload, spec_text
from tflaunch.spec.load import LoadedSpec
from tflaunch.spec.model import Gpus, Spec

# A file, since TFLAUNCH_SPEC_YAML would draw a warning that it differs from the folder's devices.yaml.
SPEC_PATH = "/tflaunch-spec.yaml"
# A folder of the host mounted at one of these would hide what the image needs to start.
SYSTEM_FOLDERS = ("/", "/bin", "/dev", "/etc", "/lib", "/opt", "/opt/venv", "/proc", "/sys", "/usr", "/usr/local")


def run_in_image(image: str, loaded: LoadedSpec, target: Target, quiet: bool) -> int:
    job = Workload(loaded, Path.cwd())
    _resolve_paths(job)
    mounts, secrets = _mounts(job, target), _secrets(job)
    with engine_errors():
        client = connect()
        own_command = ensure_image(client, image).get("Cmd")
        words = list(target.arguments) or job.command or own_command
        if not words:
            raise UsageError(f"{image} has no command of its own", "name what to run after the image")
        identity = _identity(job, client.info())
        plan, lease, _ = acquire(loaded, os.environ, Target(tuple(words)).description)
        try:
            _tell(plan, quiet)
            environment = {"TFLAUNCH_SPEC": SPEC_PATH, **secrets}
            uuids = [gpu.uuid for gpu in plan.gpus]
            if uuids:
                environment["TFLAUNCH_GRANTED"] = ",".join(gpu.label for gpu in plan.gpus)
            if tokens := [*inherited_tokens(os.environ), *([lease.token] if lease else [])]:
                leases = str(lease_folder(os.environ).absolute())
                environment |= {"TFLAUNCH_LEASE": ",".join(tokens), "TFLAUNCH_LEASE_DIR": leases}
                mounts[leases] = Mount(leases, leases, type="bind")
            settings: dict[str, Any] = {
                "image": image,
                "entrypoint": ["tflaunch", "run"],
                "command": [*["--quiet"] * quiet, *words],
                "working_dir": os.getcwd(),
                "environment": environment,
                "mounts": list(mounts.values()),
                "device_requests": [DeviceRequest(driver="nvidia", device_ids=uuids, capabilities=[["gpu"]])]
                * bool(uuids),
            }
            settings |= identity | _resources(job, len(uuids))
            files = {SPEC_PATH: spec_text(_with_cards(job.spec, plan)).encode()}
            return run_container(client, settings, files, job.grace_seconds)
        finally:
            if lease:
                lease.release()


def _tell(plan: Plan, quiet: bool) -> None:
    """The banner comes from inside, where the cards that were passed over cannot be seen."""
    for warning in plan.warnings:
        say(f"warning: {warning}")
    for notice in () if quiet or plan.gpus else plan.notices:
        say(notice)


def _with_cards(spec: Spec, plan: Plan) -> Spec:
    if not plan.gpus:
        return replace(spec, gpus=Gpus(count=0))
    if spec.gpus is None:
        return spec
    uuids = tuple(gpu.uuid for gpu in plan.gpus)
    return replace(spec, gpus=Gpus(device_ids=uuids, exclusive=spec.gpus.exclusive, fallback=spec.gpus.fallback))


def _secrets(job: Workload) -> dict[str, str]:
    for secret in job.deploy.secrets:
        if not os.environ.get(secret.env):
            raise job.refusal("deploy.secrets", f"{secret.env} is not set", "export it in this shell")
    return {secret.env: os.environ[secret.env] for secret in job.deploy.secrets}


def _resolve_paths(job: Workload) -> None:
    """Make the spec's paths absolute here: the container has another HOME, and a link may lead out of the mounts."""
    for key in (*KEPT_FOLDERS, "report.expect"):
        section, name = key.split(".")
        if written := getattr(getattr(job.spec, section), name):
            path = Path(expand_path(written))
            on_volume = any(path.is_relative_to(volume.path) for volume in job.host_volumes())
            job.change(section, **{name: str(path) if on_volume else os.path.realpath(path)})


def _mounts(job: Workload, target: Target) -> dict[str, Any]:
    """Folders keep their paths, so that arguments and tracebacks mean the same on both sides."""
    spec, here = job.spec, Path.cwd()
    volumes = job.host_volumes()
    # A script that is not here may be the image's own.
    script = target.script if target.script and target.script.exists() else None
    code = (os.path.abspath(script.parent), script.parent.resolve(), script.resolve().parent) if script else ()
    written = [Path(f) for f in (spec.checkpoint.dir, spec.report.dir, spec.runtime.cache) if f]
    read = [Path(p) for p in (*code, spec.report.expect) if p]
    mounts: dict[str, Any] = {}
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
        source = job.host_path(volume.host or "")
        if not source.exists():
            raise job.refusal("deploy.volumes", f"{source} does not exist", "make it, or correct the path")
        mounts[volume.path] = Mount(volume.path, str(source), type="bind", read_only=volume.read_only)
    return mounts


def _identity(job: Workload, engine: dict[str, Any]) -> dict[str, Any]:
    if job.deploy.user:
        return {"user": job.deploy.user}
    # A rootless engine maps the container's root to the caller.
    if "name=rootless" in (engine.get("SecurityOptions") or ()):
        return {"user": "0:0"}
    return {"user": f"{os.getuid()}:{os.getgid()}", "group_add": list(map(str, os.getgroups()))}


def _resources(job: Workload, gpus: int) -> dict[str, Any]:
    deploy = job.deploy
    ports: dict[int, list[tuple[str, int]]] = {}
    for port in deploy.ports:
        ports.setdefault(port.target, []).append((port.address, port.published))
    return {
        "ports": ports,
        "shm_size": job.shm_mib_for(gpus) << 20,
        "nano_cpus": deploy.cpus and math.ceil(deploy.cpus * 1e9),
        "mem_limit": deploy.memory and deploy.memory << 20,
    }
