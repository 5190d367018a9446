"""What the words after `docker run IMAGE` mean."""

from __future__ import annotations

import os
import signal
from typing import NoReturn

from tflaunch.cli import COMMANDS
from tflaunch.cli.main import main
from tflaunch.host.apptainer import under_apptainer

SHELLS = ("sh", "bash", "dash")
# The one folder that stays writable under a read-only root.
SCRATCH = "/dev/shm"


def enter(arguments: list[str]) -> NoReturn:
    _suit_any_user()
    first, *rest = arguments or ["--help"]
    # CI runners and people start a shell and call tflaunch from it. `bash train.sh` is a job like any other.
    if os.path.basename(first) in SHELLS and (not rest or rest[0].startswith("-")):
        # Python ignores SIGPIPE, and the shell would inherit that.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execvp(first, arguments)
    if first == "tflaunch":
        main(rest)
    main([first, *rest] if first in (*COMMANDS, "-h", "--help", "--version") else ["run", *arguments])


def _suit_any_user() -> None:
    # Libraries ask for the user's name, and a UID without a passwd entry has none.
    os.environ.setdefault("USER", f"uid{os.getuid()}")
    # Apptainer keeps the user's real HOME, also where only a folder in it is bound. What goes to ~/ck must last.
    defaults = {"TMPDIR": "/tmp"} if under_apptainer(os.environ) else {"HOME": "/", "TMPDIR": "/tmp"}
    for name, default in defaults.items():
        if not os.access(os.environ.get(name, default), os.W_OK):
            os.environ[name] = SCRATCH
