"""The options that several commands share."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import Any

import click
import msgspec
from msgspec.structs import replace

from tflaunch.launch.target import Target
from tflaunch.spec.load import LoadedSpec, SpecOptions

python_option = click.option(
    "--python",
    metavar="PATH",
    help="The job's Python: a name, a path or an environment's folder. It doesn't need tflaunch installed.",
)
on_option = click.option(
    "--on", type=click.Choice(["docker", "k8s", "slurm"]), help="Where the job runs, if not straight on this machine."
)


class TargetCommand(click.Command):
    """Ends the options at the target, so that all that follows reaches the user's program as it was typed."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [param for param in self.params if isinstance(param, click.Option)]
        take_a_value = {name for option in options if not option.is_flag for name in option.opts}
        end = 0
        while end < len(args) and args[end].startswith("-") and args[end] not in ("-m", "--", "-"):
            if args[end].startswith("-m"):  # As python takes -mjson.tool.
                args[end : end + 1] = ["-m", args[end][2:]]
                break
            end += 1 + (args[end] in take_a_value)
        try:
            rest = super().parse_args(ctx, args[:end])
        except click.NoSuchOption as error:
            advice = "Options for the script go after the script's name."
            raise click.UsageError(f"{error.format_message()}\n{advice}", ctx) from None
        ctx.params["target"] = Target(tuple(args[end:]), ctx.params.pop("python", None))
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS] SCRIPT | -m MODULE | -- COMMAND [ARGS]..."]


def job_options(command: Callable[..., Any]) -> Callable[..., Any]:
    name = click.option("--name", metavar="NAME", help="A name for `jobs`, `logs` and `stop`. Other users can see it.")
    detach = click.option("-d", "--detach", is_flag=True, help="Run in the background with a log, and print the name.")
    return on_option(name(detach(command)))


def spec_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add --spec, --profile, --gpus and --set, and pass them on as the argument `options`."""

    @click.option(
        "--spec", metavar="FILE", help="The spec file. By default, devices.yaml in this folder or next to the script."
    )
    @click.option("--profile", metavar="NAME", help="Apply this profile from the spec's `profiles`.")
    @click.option("--gpus", metavar="GPUS", help="Override `gpus`: all, none, 0,2, device=2, count=2 or a UUID.")
    @click.option(
        "--set",
        "settings",
        metavar="KEY=VALUE",
        multiple=True,
        help="Override one key, such as memory.limit=3GiB. Can be repeated.",
    )
    @functools.wraps(command)
    def with_options(
        *args: Any, spec: str | None, profile: str | None, gpus: str | None, settings: tuple[str, ...], **kwargs: Any
    ) -> Any:
        return command(*args, options=SpecOptions(spec, profile, gpus, settings), **kwargs)

    return with_options


def place_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add --on, and the options that say which cluster and namespace the spec names."""

    @on_option
    @click.option("--spec", metavar="FILE", help="With --on k8s: the spec that names the context and the namespace.")
    @click.option("--profile", metavar="NAME", help="With --on k8s: apply this profile.")
    @click.option("--set", "settings", metavar="KEY=VALUE", multiple=True, help="With --on k8s: override one key.")
    @functools.wraps(command)
    def with_options(
        *args: Any, spec: str | None, profile: str | None, settings: tuple[str, ...], **kwargs: Any
    ) -> Any:
        return command(*args, options=SpecOptions(spec, profile, None, settings), **kwargs)

    return with_options


def print_json(value: object) -> None:
    """What --json prints. It is always UTF-8, which paths and variables need not be."""
    text = json.dumps(msgspec.to_builtins(value))
    plain = json.loads(text, parse_constant=lambda _: None)  # JSON has no NaN.
    click.echo(json.dumps(plain, indent=2, ensure_ascii=False).encode(errors="replace"))


def with_choice(loaded: LoadedSpec, *, resume: bool, fresh: bool) -> LoadedSpec:
    """Apply --resume or --fresh, which take the place of checkpoint.on_change."""
    if resume and fresh:
        raise click.UsageError("Choose one of --fresh and --resume.")
    if not (resume or fresh):
        return loaded
    checkpoint = replace(loaded.spec.checkpoint, on_change="fresh" if fresh else "resume")
    return replace(loaded, spec=replace(loaded.spec, checkpoint=checkpoint), fresh=fresh)
