"""Paths and variables of a spec that would not mean on a Slurm node what they seem to."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from tflaunch.protocol.project import APP
from tflaunch.render.shell import VARIABLE
from tflaunch.render.workload import Workload
from tflaunch.spec.checkpoint import BARE_VARIABLE
from tflaunch.spec.report import RECORDS

NODE_LOCAL = re.compile(r"(/tmp|/var/tmp|/dev/shm|/lscratch|\$\{(SLURM_)?TMPDIR(:-[^}]*)?\})(/|$)")
# These differ in the next start, or may.
OF_ONE_START = re.compile(r"HOSTNAME|SLURMD_NODENAME|SLURM_(\w*NODELIST|JOB_(START|END)_TIME|TASK_PID)")
# In capitals, as variables are named: other text has a $ too.
FOR_A_SHELL = re.compile(r"\$\{[A-Z][A-Z0-9_]+(:-[^}]*)?\}|\$[A-Z][A-Z0-9_]+|(?:^|(?<==))~(?=/)")


def check_paths(job: Workload) -> None:
    if job.spec.checkpoint.dir:
        _check_next_start(job, job.spec.checkpoint.dir)
    _check_braces(job)
    for key, text, fix in _taken_as_written(job):
        if found := FOR_A_SHELL.search(text):
            job.warn(key, f"{found[0]} stays as it is written, because no shell reads it; {fix}")
    script = next(iter(job.deploy.command), "")
    is_elsewhere = script.endswith(".py") and os.path.isfile(script) and not os.path.exists(job.host_path(script))
    if is_elsewhere and not job.submission:
        there = os.path.relpath(script, job.host_path("."))
        job.warn("deploy.command", f"the job runs in the spec's folder, from where {script} is {there}")


def _check_next_start(job: Workload, folder: str) -> None:
    """The requeued job must find its checkpoints."""
    for name, _ in VARIABLE.findall(folder):
        if name == "SLURM_RESTART_COUNT":
            raise job.refusal("checkpoint.dir", "each restart would get an empty folder", "use ${SLURM_JOB_ID}")
        if OF_ONE_START.fullmatch(name) and name not in job.spec.env:
            cause = f"${{{name}}} can change when the job is requeued, and it would then start over"
            job.warn("checkpoint.dir", f"{cause}; use ${{SLURM_JOB_ID}}")
    if NODE_LOCAL.match(on_node := _on_the_node(job, folder)):
        cause = f"each node usually has its own {on_node}, so on another node the job would start over"
        job.warn("checkpoint.dir", cause)


def _on_the_node(job: Workload, folder: str) -> str:
    folder = VARIABLE.sub(lambda found: job.spec.env.get(found[1]) or found[0], folder)
    if not job.deploy.slurm.apptainer or folder.startswith(("~", "${")):
        return folder
    inside = PurePosixPath(posixpath.normpath(posixpath.join(APP, folder)))
    for volume in sorted(job.deploy.volumes, key=lambda volume: -len(volume.path)):
        if volume.host and inside.is_relative_to(volume.path):
            return str(volume.host / inside.relative_to(volume.path))
    return folder


def _check_braces(job: Workload) -> None:
    folders = {"checkpoint.dir": job.spec.checkpoint.dir, "report.dir": job.spec.report.dir}
    for key, path in (folders | {"deploy.slurm.apptainer": job.deploy.slurm.apptainer}).items():
        for name in BARE_VARIABLE.findall(path or ""):
            job.warn(key, f"${name} is part of the name; for the variable's value, write ${{{name}}}")
        if pattern := re.search(r"%[jJA]", path or ""):
            job.warn(key, f"{pattern[0]} is part of the name; for the job's number, write ${{SLURM_JOB_ID}}")


def _taken_as_written(job: Workload) -> Iterator[tuple[str, str, str]]:
    """Each key, its text, and the way to give it a variable's value."""
    spec, command = job.spec, job.deploy.command
    if not any(re.fullmatch(r"-[a-z]*c", word) for word in command[1:3] if command[0].endswith("sh")):
        yield from (("deploy.command", word, "to use a shell, write [sh, -c, 'exec ...']") for word in command)
    for name, value in spec.env.items():
        yield f"env.{name}", value, "write the value itself, or export the variable before sbatch"
    for option in job.deploy.slurm.options:
        yield "deploy.slurm.options", option, "write the value itself, or %j for the job's number in a log's name"
    for key in ("runtime.cache", *RECORDS):
        yield key, (spec.path(key) or "").removeprefix("~"), "write the path itself"
