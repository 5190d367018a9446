"""What is added to a container whose image has no tflaunch: the code that runs inside a job, and a start script."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

PACKAGE = Path(__file__).parents[2]
INSIDE_CODE = (
    "__init__.py",
    "releases.py",
    "protocol/*.py",
    "cuda/*.py",
    "reuse/*.py",
    "inside/**/*.py",
    "testing/*.py",
)
ROOT = "/.tflaunch"
# The entrypoint's only argument. One plain word survives `exec $@`, `bash -c` and `conda run` alike.
START_SCRIPT = f"{ROOT}/start"
BOOT_FOLDER = f"{ROOT}/tflaunch/inside/boot"
USE_BOOT_FOLDER = f'export PYTHONPATH="{BOOT_FOLDER}${{PYTHONPATH:+:$PYTHONPATH}}"'
SCRATCH = f"{ROOT}/scratch"
PID_FILE = f"{SCRATCH}/pid"
# Libraries ask for the user's name and write to HOME. A UID without a passwd entry has neither.
SUIT_ANY_USER = f"""\
export USER="${{USER:-$(id -un 2>/dev/null)}}"
[ -w "$HOME" ] || export PYTHONUSERBASE="${{PYTHONUSERBASE:-$HOME/.local}}" HOME={SCRATCH}
"""


def added_files(commands: str, variables: Mapping[str, str], folder: str) -> dict[str, bytes]:
    """The start script runs after the image's entrypoint, so its variables and working folder replace that one's."""
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    script = f"#!/bin/sh\necho $$ >{PID_FILE}\n{SUIT_ANY_USER}{exports}cd {shlex.quote(folder)} || exit\n{commands}\n"
    paths = [path for pattern in INSIDE_CODE for path in PACKAGE.glob(pattern)]
    code = {f"{ROOT}/tflaunch/{path.relative_to(PACKAGE)}": path.read_bytes() for path in paths}
    return code | {f"{SCRATCH}/": b"", START_SCRIPT: os.fsencode(script)}


def pth_file(site_packages: str) -> dict[str, bytes]:
    """Starts tflaunch where PYTHONPATH is replaced or ignored. It takes the place of an installed tflaunch's file."""
    return {f"{site_packages}/tflaunch.pth": f"import sys; sys.path.insert(0, {BOOT_FOLDER!r})\n".encode()}


def job_commands(command: list[str]) -> str:
    return f"{USE_BOOT_FOLDER}\nexec {shlex.join(command)}"


def signal_command(number: int) -> list[str]:
    """Signals the job from within its container. The status is 1 if the job has not begun, or has ended."""
    return ["/bin/sh", "-c", f"read pid <{PID_FILE} && kill -{number} $pid || exit 1"]
