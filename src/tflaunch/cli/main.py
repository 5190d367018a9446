"""The `tflaunch` command: the one place where errors become messages and statuses."""

from __future__ import annotations

import errno
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn, cast

import click

from tflaunch.cli import COMMANDS
from tflaunch.protocol.errors import TflaunchError, UsageError
from tflaunch.protocol.messages import report_error
from tflaunch.protocol.version import __version__


class _LazyGroup(click.Group):
    """Imports a subcommand only when it is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return cast(click.Command, importlib.import_module(f"tflaunch.cli.{cmd_name}").command)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not args[0].startswith("-"):
            from tflaunch.spec.kinds import suggest

            fix = f"to run a script, write `tflaunch run {args[0]}`" if args[0].endswith(".py") else ""
            fix = fix or suggest(args[0], COMMANDS) or "`tflaunch --help` lists the commands"
            raise UsageError(f"there is no command {args[0]!r}", fix)
        return super().resolve_command(ctx, args)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="tflaunch")
def tflaunch() -> None:
    """Run an unedited TensorFlow script on the GPUs that devices.yaml asks for.

    Start with `tflaunch devices`, `tflaunch plan` and `tflaunch run train.py`.
    """


def main(args: Sequence[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Paths and variables need not be valid in its encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = tflaunch.main(args, prog_name="tflaunch", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        status = error.exit_code
    except TflaunchError as error:
        report_error(error)
        status = error.status
    except FileNotFoundError:
        if os.path.exists(os.path.realpath("/proc/self/cwd")):
            raise
        report_error(UsageError("the working folder has been deleted", "`cd` to a folder that exists"))
        status = UsageError.status
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        report_error(TflaunchError(f"cannot write {error.filename or 'the output'}: {error.strerror}"))
        # Python would try again as it exits, and change the status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        status = TflaunchError.status
    except (KeyboardInterrupt, click.Abort):
        # Dying of the signal is what stops a shell loop around this command.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGINT)
        status = 128 + signal.SIGINT
    sys.exit(status)
