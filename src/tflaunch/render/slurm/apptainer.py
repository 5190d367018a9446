"""Running a job in an Apptainer image: the project is mounted at /app, as Compose mounts it."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import PurePosixPath
from typing import NamedTuple

from tflaunch.protocol.errors import SpecError
from tflaunch.protocol.project import APP
from tflaunch.render.shell import VARIABLE, path_word, quoted
from tflaunch.render.workload import KEPT_FOLDERS, OUTPUTS, Workload
from tflaunch.spec.deploy_kinds import Volume
from tflaunch.spec.report import RECORDS

HIDE_THE_ENVIRONMENT = "{APPTAINER,SINGULARITY}_{CLEANENV,CONTAINALL,COMPAT}"
# A folder's path in the container is known only once its variables are. realpath -s follows no link.
SHARE = f"""\
# Make a folder, and show it to the job under the same name.
share() {{
    mkdir -p -- "$1" || exit {SpecError.status}
    case $1 in
        /*) binds+=(--bind "$1") ;;
        *) binds+=(--bind "$1:$(realpath -ms -- "{APP}/$1")") ;;
    esac
}}"""


class Container(NamedTuple):
    """Lines of Bash that prepare the folders, and the words that start the image."""

    preparation: list[str]
    words: list[str]


def container(job: Workload, image: str) -> Container:
    volumes = job.host_volumes(expanded=True)
    lines = _binds(job, volumes)
    if shared := [f"share {word}" for word in dict.fromkeys(_folders_to_share(job, volumes))]:
        lines += [SHARE, *shared]
    lines += [
        "# These name the cluster's Python packages, which would not work in the image.",
        "unset PYTHONPATH PYTHONHOME",
    ]
    lines += ["# These would hide the spec, and the job's GPUs and rank.", f"unset {HIDE_THE_ENVIRONMENT}"]
    # Without --no-eval, a shell in the image would expand the job's arguments.
    flags = (["--nv"] if job.gpus.count else []) + ["--no-eval", "--pwd", APP, '"${binds[@]}"']
    return Container(lines, ["apptainer", "run", *flags, "--", path_word(image, variables=True)])


def _binds(job: Workload, volumes: list[Volume]) -> list[str]:
    binds, folders = [], []
    if all(volume.path != APP for volume in volumes):
        binds.append(f".:{APP}")
        # Apptainer does not make a mount point inside another mount.
        inner = [OUTPUTS, *(volume.path for volume in volumes if _in(volume.path, APP))]
        folders += [quoted(posixpath.relpath(path, APP)) for path in inner]
    for volume in sorted(volumes, key=lambda volume: len(volume.path)):
        host = path_word(_bindable(job, "deploy.volumes", volume.host or ""), variables=volume.expand)
        binds.append(
            f"{host}:{quoted(_bindable(job, 'deploy.volumes', volume.path))}" + (":ro" if volume.read_only else "")
        )
        if not volume.read_only:
            folders.append(host)
    made = [f"[[ -e {folder} ]] || mkdir -p -- {folder}" for folder in dict.fromkeys(folders)]
    return [*made, f"binds=({' '.join(f'--bind {bind}' for bind in binds)})"]


def _folders_to_share(job: Workload, volumes: list[Volume]) -> Iterator[str]:
    for key in (*KEPT_FOLDERS, *RECORDS):
        if not (path := job.spec.path(key)):
            continue
        has_variables = key.endswith(".dir")
        folder = _known_at_the_start(job, path) if has_variables else path
        holders = [volume for volume in volumes if _in(folder, volume.path)]
        if folder.startswith(("~", "${")) or not (holders or _in(folder, APP)):
            folder = posixpath.dirname(folder) if key in RECORDS else folder
            yield path_word(_bindable(job, key, folder), variables=has_variables)
        elif key not in RECORDS and holders and max(holders, key=lambda volume: len(volume.path)).read_only:
            raise job.refusal(key, f"{path} is on a read-only volume", "use another folder")


def _known_at_the_start(job: Workload, folder: str) -> str:
    """The folder up to the first of Slurm's variables, which may differ from task to task."""
    # The job expands the spec's own variables, and the batch script does not have them.
    folder = VARIABLE.sub(lambda found: job.spec.env.get(found[1], "").replace("${", "$${") or found[0], folder)
    first, *rest = PurePosixPath(folder).parts or ["."]
    top = [rest.pop(0)] if first == "/" and rest else []
    return posixpath.join(first, *top, *takewhile(lambda part: "${SLURM" not in part, rest))


def _in(path: str, folder: str) -> bool:
    """Whether the job's `path` is in this folder of the container."""
    return PurePosixPath(posixpath.normpath(posixpath.join(APP, path))).is_relative_to(folder)


def _bindable(job: Workload, key: str, path: str) -> str:
    if re.search(r"[,:]", VARIABLE.sub("", path)):
        raise job.refusal(
            key, f"Apptainer cannot bind {path}", "use a path with no comma or colon, such as a link to it"
        )
    return path
