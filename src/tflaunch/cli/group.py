"""The subcommands, each imported only when it is used."""

from __future__ import annotations

import importlib
from collections.abc import Sequence

import click

from tflaunch.cli import COMMANDS
from tflaunch.protocol.version import __version__


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"tflaunch.cli.{cmd_name}").command
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="tflaunch")
def tflaunch() -> None:
    """Run TensorFlow on the GPUs that a YAML file names."""


def dispatch(args: Sequence[str]) -> int | None:
    try:
        status: int | None = tflaunch.main(args, prog_name="tflaunch", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        raise KeyboardInterrupt from None
    return status
