"""What every way of running in a container shares: the spec that goes in, its command, and where its files last."""

from __future__ import annotations

import json
import math
import os
import posixpath
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from tflaunch.host.leases import DEFAULT_DIR
from tflaunch.plan.selection import check_distinct
from tflaunch.protocol.errors import SpecError
from tflaunch.protocol.files import expand_path
from tflaunch.protocol.project import APP, VENDORED
from tflaunch.render.documents import Document, to_yaml
from tflaunch.spec.deploy import Deploy
from tflaunch.spec.deploy_kinds import Volume
from tflaunch.spec.document import parse
from tflaunch.spec.load import DEFAULT_NAME, REPLACES_LINE, LoadedSpec, SpecOptions, says_the_same
from tflaunch.spec.model import Gpus, Spec
from tflaunch.spec.rendered import KEY, Rendered
from tflaunch.spec.section import as_document
from tflaunch.spec.sweep import placeholders_in

OUTPUTS = "/app/outputs"
# The image's HOME, where Keras keeps its downloads and CUDA its compiled kernels.
CACHE = "/cache"
# The parent, because Docker would make a missing lease folder that only root can write.
LOCKS = posixpath.dirname(DEFAULT_DIR)
IMAGE_USER = 1000
# What `count: all` is taken to mean where memory must be sized ahead.
MANY_GPUS = 8
# A service's health check: every so often, this long to answer, so many failures in a row, and time to load a model.
HEALTH_EVERY_S, HEALTH_TIMEOUT_S, HEALTH_FAILURES, HEALTH_START_S = 10, 5, 6, 1800
FOLDER_VARIABLE = re.compile(r"(?a)(?<!\$)\$\{(\w+)[^}]*\}")
KEPT_FOLDERS = ("checkpoint.dir", "report.dir", "runtime.cache")
EXACT_ID = re.compile(r"\d+(:\d+)?|(GPU|MIG)-[0-9a-f-]{36}")
Writer = Callable[[Document], str]


class Submission(NamedTuple):
    """A job that `--on` starts at once, in the working folder, with the spec as it is at that moment."""

    name: str
    # What follows `tflaunch`.
    words: tuple[str, ...]


class Workload:
    """A spec on its way to one target. `folder` is where the manifest will lie; `notices` are for the user."""

    # In place of a digest, for a key that the command line set and that no edit to the spec can change.
    OVERRIDDEN = "overridden"

    def __init__(
        self, loaded: LoadedSpec, folder: Path, options: SpecOptions | None = None, submission: Submission | None = None
    ) -> None:
        check_distinct(loaded)
        self.submission = submission
        self.name = submission.name if submission else loaded.spec.deploy.name
        self.options = options or SpecOptions()
        self.loaded = loaded
        self.folder = folder
        self.spec = loaded.spec
        self.deploy = loaded.spec.deploy
        self.workers = loaded.spec.workers.count
        self.notices: list[str] = []
        for secret in self.deploy.secrets:
            if secret.env in self.spec.env:
                raise self.refusal("deploy.secrets", f"{secret.env} is also under `env`", "keep one of the two")
        self._check_service()

    def _check_service(self) -> None:
        deploy = self.deploy
        for key, is_set in (("replicas", deploy.replicas > 1), ("health", deploy.health)):
            if is_set and deploy.kind != "service":
                raise self.refusal(
                    f"deploy.{key}", "this key only applies to a service", "set `kind: service`, or remove it"
                )
        if deploy.health and not (deploy.health.port or deploy.ports):
            raise self.refusal("deploy.health", "there is no port to check", "add `port`, or deploy.ports")
        targets = {port.published: port.target for port in deploy.ports}
        if deploy.health and (port := deploy.health.port) in targets and port not in targets.values():
            self.warn(
                "deploy.health.port", f"this is read in the container, where {port} of `ports` is {targets[port]}"
            )

    def refusal(self, key: str, cause: str, fix: str) -> SpecError:
        return SpecError(f"{self.loaded.where(key)}: {cause}", fix)

    def notice(self, key: str, text: str) -> None:
        self.notices.append(f"{self.loaded.where(key)}: {text}")

    def warn(self, key: str, text: str) -> None:
        self.notices.append(f"warning: {self.loaded.where(key)}: {text}")

    def spec_text(self, write: Writer = to_yaml, *, in_project: bool = True) -> str:
        """The value of TFLAUNCH_SPEC_YAML. The job warns that devices.yaml differs only once the manifest is stale.

        `in_project` says that the job starts in the project's folder, and not in the image's /app.
        """
        source, plain = Path(self.loaded.source or os.devnull), spec_text(self.spec, write)
        # The image of a project that `init` made has that project's spec.
        sees_source = source.name == DEFAULT_NAME and (in_project or (source.parent / VENDORED).is_dir())
        if sees_source and says_the_same(source, parse(plain.encode(), "spec")):
            return plain
        return REPLACES_LINE + plain

    def spec_within(self, folder: Path) -> str | None:
        """The path of the spec's file from that folder, if it lies there."""
        if self.submission or not (file := self.loaded.file):
            return None
        spec, folder = file.resolve(), folder.resolve()
        return str(spec.relative_to(folder)) if spec.is_relative_to(folder) else None

    def pointer_text(self, target: str, path: str, granted: Sequence[str], write: Writer = to_yaml) -> str:
        """The value of TFLAUNCH_SPEC_YAML for a container that can read the spec's own file at `path`."""
        overridden = {"deploy.command": self.OVERRIDDEN} if self.options.command else {}
        rendered = Rendered(
            target=target,
            spec=path,
            profile=self.loaded.profile,
            gpus=self.options.gpus,
            settings=self.options.settings,
            granted=tuple(granted),
            container=self.container_keys(target) | overridden,
        )
        return write({KEY: msgspec.to_builtins(rendered)})

    def container_keys(self, target: str) -> dict[str, str]:
        """A digest of each key that the target's file settles. `granted` stands for the GPUs."""
        spec = self.loaded.spec
        elsewhere = {"compose", "k8s", "slurm", "github", "gitlab", "system_packages", "extras"} - {target}
        keys = {f"deploy.{key}": value for key, value in as_document(spec.deploy).items() if key not in elsewhere}
        if target == "compose":
            keys["workers"] = spec.workers.count if spec.workers.count > 1 else None
        elif target == "slurm":  # A job that is requeued goes on with the copy in its file, so nothing may differ.
            keys |= as_document(replace(spec, deploy=Deploy()))
        else:
            keys |= {"report.dir": spec.report.dir, "deploy.grace": None}
        texts = {key: json.dumps(value, sort_keys=True) for key, value in keys.items() if value is not None}
        return {key: f"{zlib.crc32(text.encode()):08x}" for key, text in texts.items()}

    def grant(self, worker: int) -> tuple[str, ...]:
        """The host's ids of one container's GPUs. Docker's `count` always means the first ones, so it is never used."""
        if ids := self.gpus.device_ids:
            share = len(ids) // self.workers
            own = ids[worker * share :][:share]
            # CDI knows no UUID prefixes.
            return own if all(map(EXACT_ID.fullmatch, own)) else ("all",)
        return ("all",) if self.gpus.count else ()

    @property
    def health_check(self) -> tuple[int, str] | None:
        """The container's port, and the path."""
        health = self.deploy.health
        return (health.port or self.deploy.ports[0].target, health.path) if health else None

    def check_replicas(self) -> None:
        for key in ("checkpoint.dir", "report.dir") if self.deploy.replicas > 1 else ():
            folder = self.spec.path(key)
            if folder and "${HOSTNAME}" not in folder:
                raise self.refusal(key, "every replica would write to this folder", "end it with /${HOSTNAME}")

    @property
    def gpus(self) -> Gpus:
        return self.spec.gpus or Gpus(count="all")

    @property
    def gpus_each(self) -> int | None:
        """How many GPUs each worker gets; None for all that there are."""
        if self.gpus.device_ids:
            return len(self.gpus.device_ids) // self.workers
        return self.gpus.count if isinstance(self.gpus.count, int) else None

    @property
    def pods_at_once(self) -> int:
        sweep = self.spec.sweep
        return min(sweep.parallel or sweep.size, sweep.size) if sweep.size else self.workers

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

    @property
    def arguments(self) -> list[str]:
        """What the image's entrypoint is given."""
        return list(self.submission.words) if self.submission else self.command

    def host_names(self, name: str, count: int) -> list[str]:
        names = [f"{name}-{index}" for index in range(count)]
        if len(names[-1]) > 63:
            most = 63 - len(names[-1]) + len(name)
            raise self.refusal(
                "deploy.name", f"the host name {names[-1]} is longer than 63 characters", f"use at most {most}"
            )
        return names

    def worker_names(self, name: str) -> list[str]:
        if self.deploy.kind == "service":
            raise self.refusal("deploy.kind", "a service cannot have workers", "use `job`")
        return self.host_names(name, self.workers)

    def leave_out_sweep(self) -> None:
        """For a target that runs one job."""
        if not (names := set(self.spec.sweep.over)):
            return
        who = "only `tflaunch sweep`, `render k8s` and `render slurm` run a sweep"
        if used := sorted(names & placeholders_in([*self.command, *self.spec.env.values()])):
            fix = "give it a value, as in `-- train.py --lr 0.1` at the end of this command"
            raise self.refusal("sweep", f"{who}, so nothing would fill in {{{used[0]}}}", fix)
        self.notice("sweep", f"{who}; this file runs the command once")

    def change(self, section: str, **values: object) -> None:
        """Change the spec that goes into the container."""
        self.spec = replace(self.spec, **{section: replace(getattr(self.spec, section) or Gpus(), **values)})

    def host_path(self, path: str) -> Path:
        """A relative path in a spec starts at the spec's own folder."""
        file = self.loaded.file
        return Path(expand_path(path, file.parent if file else Path()))

    def host_volumes(self, *, named: bool = False, expanded: bool = False) -> list[Volume]:
        """The volumes to mount, without claims for outputs and the cache, which have a place of their own.

        `named` and `expanded` say whether the target can mount a Docker volume, and a path with variables.
        """
        for volume in self.deploy.volumes:
            if not (volume.host or volume.volume) and (volume.read_only or volume.path not in (OUTPUTS, CACHE)):
                cause = "has only a claim, which only Kubernetes can mount"
            elif volume.volume and not named:
                cause = "is a named volume, which only Docker and Podman have"
            elif volume.expand and not expanded:
                cause = "has a variable in its `host`, which only Compose and `run --image` expand"
            else:
                self._notice_compose_syntax(volume)
                continue
            fix = "give it a plain `host: FOLDER`, or give each target a profile with its own volumes"
            raise self.refusal("deploy.volumes", f"{volume.path} {cause}", fix)
        return [volume for volume in self.deploy.volumes if volume.host or volume.volume]

    def _notice_compose_syntax(self, volume: Volume) -> None:
        """A `host` is always a folder, but Compose would read these two forms otherwise."""
        host, path = volume.host or "", volume.path
        if volume.expand or not host:
            return
        if re.search(r"\$\{?[A-Za-z_]", host) and not os.path.exists(self.host_path(host)):
            braced = json.dumps(re.sub(r"\$\{?(\w+)(?:(?::?[-?+][^}]*)?\})?", r"${\1}", host))
            other = f"for the variable's value, write {{host: {braced}, expand: true, path: {path}}}"
        elif re.fullmatch(r"[A-Za-z0-9][\w.-]+", host):
            other = f"write ./{host} to say so, or {{volume: {host}, path: {path}}} for a named volume"
        else:
            return
        self.notice("deploy.volumes", f"{host} means the folder {self.host_path(host)}; {other}")

    def keep_folders(self, volumes: Sequence[Volume]) -> list[str]:
        """Move the spec's folders onto a volume where they would go with the container. Returns those with no place."""
        homeless = []
        for key in KEPT_FOLDERS:
            section, name = key.split(".")
            folder = self.spec.path(key)
            if not folder:
                continue
            variables = list(FOLDER_VARIABLE.finditer(folder)) if name == "dir" else []
            self._notice_variables(key, [variable[1] for variable in variables])
            known = FOLDER_VARIABLE.sub(lambda found: self.spec.env.get(found[1], found[0]), folder)
            # A variable at the start could lead anywhere.
            if not FOLDER_VARIABLE.match(known) and _lasts(known, volumes):
                continue
            moved = posixpath.join(CACHE if name == "cache" else OUTPUTS, section if name == "dir" else "kernels")
            if variables:  # They keep one job's folder apart from another's.
                moved += "/" + folder[folder.rfind("/", 0, variables[0].start()) + 1 :]
            if _lasts(moved, volumes):
                self.change(section, **{name: moved})
                self.notice(key, f"{folder} is on no writable volume, so the container uses {moved}")
            else:
                homeless.append(key)
        return homeless

    def _notice_variables(self, key: str, names: list[str]) -> None:
        given = {*self.spec.env, *(secret.env for secret in self.deploy.secrets)}
        for name in (name for name in names if name not in given | {"HOSTNAME"}):
            self.notice(
                key, f"${{{name}}} is read in the container, not in your shell; set it with --set env.{name}=VALUE"
            )
        if "HOSTNAME" in names and key == "checkpoint.dir":
            self.warn(key, "${HOSTNAME} can change when a container is replaced, and the job would then not resume")


def _lasts(folder: str, volumes: Sequence[Volume]) -> bool:
    inside = CACHE + folder[1:] if folder.partition("/")[0] == "~" else folder
    if inside.startswith("~"):  # Another user's home, which only the image knows.
        return False
    path = PurePosixPath(posixpath.normpath(posixpath.join(APP, inside)))
    holders = [volume for volume in volumes if path.is_relative_to(volume.path)]
    return bool(holders) and not max(holders, key=lambda volume: len(volume.path)).read_only


def spec_text(spec: Spec, write: Writer = to_yaml) -> str:
    # Within the grace, a stopped job finishes its step and saves.
    deploy = Deploy(grace=spec.deploy.grace) if spec.checkpoint.dir else Deploy()
    document = as_document(replace(spec, deploy=deploy))
    if spec.gpus and not spec.gpus.device_ids:
        document["gpus"] = {"count": spec.gpus.count} | document["gpus"] if spec.gpus.count else "none"
    return write(document or {"version": spec.version})


def docker_size(mib: int) -> str:
    return f"{mib}m" if mib % 1024 else f"{mib // 1024}g"
