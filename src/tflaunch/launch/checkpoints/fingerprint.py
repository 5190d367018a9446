"""The part of a job's fingerprint that the launcher knows before the job starts."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence

from tflaunch.launch.environment import BOOT_FOLDER
from tflaunch.launch.target import Target, find_program
from tflaunch.protocol.files import expand_path
from tflaunch.protocol.project import find_project
from tflaunch.reuse import fingerprint
from tflaunch.reuse.fingerprint import Entry, Header
from tflaunch.reuse.inputs import OF_THE_SCHEDULER, Project, salted
from tflaunch.spec.model import Spec

SUBMISSION_VARIABLE = "TFLAUNCH_SUBMISSION"


def new_salt() -> str:
    return os.urandom(16).hex()


def this_project() -> Project:
    folder = os.getcwd()
    return Project(folder, find_project(folder, mark=".git") or find_project(folder) or folder)


def command_hash(salt: str, arguments: Sequence[str]) -> str:
    return salted(salt, list(map(this_project().portable, arguments)))


def header_for(spec: Spec, target: Target, environ: Mapping[str, str], salt: str) -> Header:
    """Of the spec, only the keys that change results count. Which GPUs, and how many, do not."""
    project, runtime = this_project(), spec.runtime
    starts_python = target.is_python or (bool(target.command) and target.names_python)
    search = [each for each in environ.get("PYTHONPATH", "").split(os.pathsep) if each not in ("", BOOT_FOLDER)]
    given = {
        "runtime.precision": runtime.precision,
        "runtime.deterministic": runtime.deterministic,
        "runtime.seed": runtime.seed,
        "strategy.scope": spec.strategy.scope,
        **({} if spec.strategy.batch_norm == "auto" else {"strategy.batch_norm": spec.strategy.batch_norm}),
        **{f"env.{name}": value for name, value in spec.env.items() if not OF_THE_SCHEDULER.fullmatch(name)},
        "PYTHONPATH": spec.env.get("PYTHONPATH") or os.pathsep.join(search),
        "python": None if starts_python else environ.get("VIRTUAL_ENV") or environ.get("CONDA_PREFIX"),
    }
    hashes = {name: salted(salt, project.portable(str(value))) for name, value in given.items()}
    folders = filter(None, (spec.checkpoint.dir, spec.report.dir, runtime.cache))
    return Header(
        *project,
        salt=salt,
        given={"command": command_hash(salt, target.arguments), **hashes},
        outputs=[project.name_of(expand_path(folder)) for folder in folders],
        starts_python=starts_python,
        submission=environ.get(SUBMISSION_VARIABLE) or environ.get("SLURM_JOB_ID", ""),
    )


def restarts(header: Header, submission: str, environ: Mapping[str, str]) -> bool:
    """Whether a scheduler has started that one again. The commands of a Slurm allocation share its number too."""
    is_again = bool(environ.get(SUBMISSION_VARIABLE)) or environ.get("SLURM_RESTART_COUNT", "0") != "0"
    return is_again and header.submission == submission


def first_entries(header: Header, spec: Spec, target: Target, environ: Mapping[str, str]) -> Iterator[Entry]:
    """The program, and the files that the command or the spec's variables name."""
    environ = {**environ, **spec.env}
    program = None if header.starts_python else find_program(target.command[0], environ)
    return fingerprint.entries_for_command(header, [*target.arguments, *spec.env.values(), program or ""], environ)
