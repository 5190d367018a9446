"""The options that several commands share."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import Any

import click
import msgspec

from tflaunch.spec.load import SpecOptions

python_option = click.option(
    "--python",
    metavar="PATH",
    help="The job's Python: a name, a path or an environment's folder. It needs no tflaunch.",
)


def spec_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add --spec, --profile, --gpus and --set, and pass them on as the argument `options`."""

    @click.option("--spec", metavar="FILE", help="The spec. By default, devices.yaml here or beside the script.")
    @click.option("--profile", metavar="NAME", help="A profile of the spec, laid over it.")
    @click.option("--gpus", metavar="GPUS", help="Override `gpus`: all, none, 0,2, device=2, count=2 or a UUID.")
    @click.option("--set", "settings", metavar="KEY=VALUE", multiple=True, help="Override a key: memory.limit=3GiB.")
    @functools.wraps(command)
    def with_options(
        *args: Any, spec: str | None, profile: str | None, gpus: str | None, settings: tuple[str, ...], **kwargs: Any
    ) -> Any:
        return command(*args, options=SpecOptions(spec, profile, gpus, settings), **kwargs)

    return with_options


def print_json(value: Any) -> None:
    """What --json prints. It is always UTF-8, which paths and variables need not be."""
    click.echo(json.dumps(msgspec.to_builtins(value), indent=2, ensure_ascii=False).encode(errors="replace"))
