"""Having the launcher's Python answer a question about the machine, as the job's may lack its packages."""

from __future__ import annotations

import os
import subprocess

from tflaunch.inside.job import Job
from tflaunch.protocol.handoff import PLAN_VARIABLE, VISIBLE_VARIABLE

PATIENCE_S = 60.0


def ask_launcher(job: Job, module: str, *arguments: str, stdin: int = subprocess.DEVNULL) -> str:
    """What the module prints. Raises OSError or SubprocessError where the launcher is outside the job's container."""
    environ = {name: value for name, value in os.environ.items() if name not in (PLAN_VARIABLE, VISIBLE_VARIABLE)}
    command = [job.plan.launcher, "-E", "-m", module, *arguments]
    return subprocess.check_output(
        command, stdin=stdin, stderr=subprocess.DEVNULL, cwd="/", env=environ, text=True, timeout=PATIENCE_S
    ).strip()
