"""What every way of running in a container shares: the spec that goes in, its command, and where its files last."""

from __future__ import annotations

import math
import os
import posixpath
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from tflaunch.host.leases import DEFAULT_DIR
from tflaunch.plan.selection import check_distinct
from tflaunch.protocol.errors import SpecError
from tflaunch.protocol.files import expand_path
from tflaunch.render.documents import Document, to_yaml
from tflaunch.spec.deploy import Deploy
from tflaunch.spec.deploy_kinds import Volume
from tflaunch.spec.load import LoadedSpec
from tflaunch.spec.model import Gpus, Spec
from tflaunch.spec.section import as_document

APP = "/app"
OUTPUTS = "/app/outputs"
# The image's HOME, where Keras keeps its downloads and CUDA its compiled kernels.
CACHE = "/cache"
# The parent, because Docker would make a missing lease folder that only root can write.
LOCKS = posixpath.dirname(DEFAULT_DIR)
IMAGE_USER = 1000
# What `count: all` is taken to mean where memory must be sized ahead.
MANY_GPUS = 8
KEPT_FOLDERS = ("checkpoint.dir", "report.dir", "runtime.cache")


class Workload:
    """A spec on its way to one target. `folder` is where the manifest will lie; `notices` are for the user."""

    def __init__(self, loaded: LoadedSpec, folder: Path) -> None:
        check_distinct(loaded)
        self.loaded = loaded
        self.folder = folder
        self.spec = loaded.spec
        self.deploy = loaded.spec.deploy
        self.workers = loaded.spec.workers.count
        self.notices: list[str] = []
        for secret in self.deploy.secrets:
            if secret.env in self.spec.env:
                raise self.refusal("deploy.secrets", f"{secret.env} is also under `env`", "keep one of the two")

    def refusal(self, key: str, cause: str, fix: str) -> SpecError:
        return SpecError(f"{self.loaded.where(key)}: {cause}", fix)

    def notice(self, key: str, text: str) -> None:
        self.notices.append(f"{self.loaded.where(key)}: {text}")

    @property
    def gpus(self) -> Gpus:
        return self.spec.gpus or Gpus(count="all")

    @property
    def gpus_each(self) -> int | None:
        """How many GPUs each worker gets; None for all that there are."""
        if self.gpus.device_ids:
            return len(self.gpus.device_ids) // self.workers
        return self.gpus.count if isinstance(self.gpus.count, int) else None

    def shm_mib(self, workers_inside: int = 1) -> int:
        return self.shm_mib_for(MANY_GPUS if self.gpus_each is None else self.gpus_each * workers_inside)

    def shm_mib_for(self, gpus: int) -> int:
        return self.deploy.shm_size or 1024 * max(gpus, 1)

    @property
    def grace_seconds(self) -> int:
        return math.ceil(self.deploy.grace)

    @property
    def command(self) -> list[str]:
        """The words after `tflaunch run`, which the image's entrypoint reads the same way."""
        words = list(self.deploy.command)
        if not words or words[0] in ("-m", "--") or (words[0].endswith(".py") and not words[0].startswith("-")):
            return words
        if words[0].startswith("-"):
            raise self.refusal("deploy.command", f"found {words[0]} first", "start with the script or program")
        # Without this, the entrypoint would run `sh -c` outside the spec.
        return ["--", *words]

    def worker_names(self) -> list[str]:
        names = [f"{self.deploy.name}-{index}" for index in range(self.workers)]
        if len(names[-1]) > 63:
            most = 63 - len(names[-1]) + len(self.deploy.name)
            raise self.refusal(
                "deploy.name", f"the host name {names[-1]} is longer than 63 characters", f"use at most {most}"
            )
        if self.deploy.kind == "service":
            raise self.refusal("deploy.kind", "workers train together once, and a service never ends", "use `job`")
        return names

    def change(self, section: str, **values: object) -> None:
        """Change the spec that goes into the container."""
        self.spec = replace(self.spec, **{section: replace(getattr(self.spec, section) or Gpus(), **values)})

    def host_path(self, path: str) -> Path:
        """A relative path in a spec starts at the spec's own folder."""
        source = self.loaded.source
        base = Path(source).parent if source and os.path.isfile(source) else Path()
        return Path(expand_path(path, base))

    def host_volumes(self) -> list[Volume]:
        """The volumes that Docker mounts. It has a place of its own for outputs and the cache."""
        for volume in self.deploy.volumes:
            if not volume.host and (volume.read_only or volume.path not in (OUTPUTS, CACHE)):
                raise self.refusal(
                    "deploy.volumes",
                    f"{volume.path} has only a claim, which Docker cannot mount",
                    "add `host: FOLDER` to it, or give each target a profile with its own volumes",
                )
        return [volume for volume in self.deploy.volumes if volume.host]

    def keep_folders(self, volumes: Sequence[Volume]) -> list[str]:
        """Move the spec's folders onto a volume where they would go with the container. Returns those with no place."""
        homeless = []
        for key in KEPT_FOLDERS:
            section, name = key.split(".")
            folder = getattr(getattr(self.spec, section), name)
            if not folder or _lasts(folder, volumes):
                continue
            moved = posixpath.join(CACHE if name == "cache" else OUTPUTS, section if name == "dir" else "kernels")
            if _lasts(moved, volumes):
                self.change(section, **{name: moved})
                self.notice(key, f"{folder} is on no writable volume, so the container uses {moved}")
            else:
                homeless.append(key)
        return homeless


def _lasts(folder: str, volumes: Sequence[Volume]) -> bool:
    inside = CACHE + folder[1:] if folder.partition("/")[0] == "~" else folder
    if inside.startswith("~"):  # Another user's home, which only the image knows.
        return False
    path = PurePosixPath(posixpath.normpath(posixpath.join(APP, inside)))
    holders = [volume for volume in volumes if path.is_relative_to(volume.path)]
    return bool(holders) and not max(holders, key=lambda volume: len(volume.path)).read_only


def spec_text(spec: Spec, write: Callable[[Document], str] = to_yaml) -> str:
    """The value of TFLAUNCH_SPEC_YAML."""
    document = as_document(replace(spec, deploy=Deploy()))
    if spec.gpus and not spec.gpus.device_ids:
        document["gpus"] = {"count": spec.gpus.count} | document["gpus"] if spec.gpus.count else "none"
    return write(document or {"version": spec.version})


def docker_size(mib: int) -> str:
    return f"{mib}m" if mib % 1024 else f"{mib // 1024}g"
