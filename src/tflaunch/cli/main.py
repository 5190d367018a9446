"""The `tflaunch` command: the one place where errors become messages and statuses."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from tflaunch.cli.group import dispatch
from tflaunch.protocol.errors import TflaunchError
from tflaunch.protocol.messages import report_error


def main(args: Sequence[str] | None = None) -> NoReturn:
    try:
        status = dispatch(sys.argv[1:] if args is None else list(args))
    except TflaunchError as error:
        report_error(error)
        status = error.status
    except KeyboardInterrupt:
        # Dying of the signal is what stops a shell loop around this command.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGINT)
        status = 128 + signal.SIGINT
    sys.exit(status)
