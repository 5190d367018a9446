"""The `tflaunch` command: the one place where errors become messages and statuses."""

from __future__ import annotations

import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from tflaunch.cli.lean import import_leanly
from tflaunch.protocol.errors import TflaunchError
from tflaunch.protocol.messages import report_error


def main(args: Sequence[str] | None = None) -> NoReturn:
    # Starting is nearly all imports, which make many objects and no garbage.
    gc.set_threshold(100_000)
    import_leanly()
    try:
        status = _dispatch(sys.argv[1:] if args is None else list(args))
    except TflaunchError as error:
        report_error(error)
        status = error.status
    except KeyboardInterrupt:
        # Dying of the signal is what stops a shell loop around this command.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGINT)
        status = 128 + signal.SIGINT
    sys.exit(status)


def _dispatch(args: list[str]) -> int | None:
    match args:
        # With no options there is nothing to parse, and click's import is a tenth of the launch.
        case ["run", first, *rest] if not first.startswith("-") or (first in ("-m", "--") and rest):
            from tflaunch.launch.job import run_job
            from tflaunch.launch.target import Target
            from tflaunch.spec.load import SpecOptions, load_spec

            target = Target((first, *rest))
            return run_job(load_spec(SpecOptions(), os.environ, target.script), target, quiet=False, trace=None)
    from tflaunch.cli.group import dispatch

    return dispatch(args)
