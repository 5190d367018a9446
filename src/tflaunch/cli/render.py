from __future__ import annotations

import os
import shutil
from pathlib import Path

import click
from msgspec.structs import replace

from tflaunch.cli.options import spec_options
from tflaunch.protocol.errors import TflaunchError, UsageError
from tflaunch.protocol.files import atomic_write
from tflaunch.protocol.messages import say
from tflaunch.render.manifest import RENDERERS, fuller_command, render
from tflaunch.spec.load import SpecOptions, load_spec

TARGET_OF_FLAG = {"cdi": "compose", "override": "compose", "dra": "k8s"}


class _RenderCommand(click.Command):
    """All that follows `--` is the job's command, as it was typed."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:end])
        ctx.params["words"] = tuple(args[end + 1 :])
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- SCRIPT [ARGS]...]"]


@click.command("render", cls=_RenderCommand)
@click.argument("target", type=click.Choice(list(RENDERERS), case_sensitive=False))
@spec_options
@click.option("-o", "--output", metavar="FILE", default="-", help="Write to this file instead of standard output.")
@click.option("--check", is_flag=True, help="Write nothing; exit with 1 if the file given to -o is out of date.")
@click.option("--cdi", is_flag=True, help="compose: request GPUs by their CDI names, as Podman needs.")
@click.option(
    "--override", is_flag=True, help="compose: write an override file whose GPUs replace those of the main file."
)
@click.option("--dra", is_flag=True, help="k8s: request GPUs with a resource claim (DRA) instead of the device plugin.")
def command(target: str, options: SpecOptions, output: str, check: bool, words: tuple[str, ...], **flags: bool) -> int:
    """Write a file for Compose, Kubernetes, Slurm or CI.

    The job runs what follows `--`, or else the spec's deploy.command.
    """
    path = Path(output)
    flags["override"] |= target == "compose" and ".override." in path.name
    chosen = [flag for flag in TARGET_OF_FLAG if flags[flag]]
    for flag in chosen:
        if TARGET_OF_FLAG[flag] != target:
            raise click.UsageError(f"--{flag} is for `render {TARGET_OF_FLAG[flag]}`.")
    if check and output == "-":
        raise click.UsageError("--check needs -o FILE, the file to check.")
    options = replace(options, command=words)
    loaded = load_spec(options, os.environ, Path(words[0]) if words and words[0].endswith(".py") else None)
    if loaded.source and os.path.realpath(loaded.source) == os.path.realpath(path):
        raise UsageError(f"{output} is the spec itself", "give -o another name")
    streamed = output == "-" or (os.path.exists(path) and not os.path.isfile(path))
    text, notices = render(target, loaded, options, Path() if streamed else path.parent, chosen)
    earlier = None if streamed else fuller_command(path, text)
    keep = f"to keep them, run this in the file's folder: {earlier}"
    if check:
        dropped = f"it was rendered with options that this command lacks; {keep}"
        _check(path, text, dropped if earlier else "run this command again without --check")
        return 0
    if earlier:
        say(f"warning: {output} was rendered with options that this command lacks, and now loses them\n  fix: {keep}")
    for notice in notices:
        say(notice)
    try:
        if streamed:
            with click.open_file(output, "wb") as stream:
                stream.write(text.encode())
                stream.flush()
        else:
            _replace(Path(os.path.realpath(path)), text)
    except OSError as error:
        raise TflaunchError(f"cannot write {output}: {error.strerror}") from None
    return 0


def _replace(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(text.encode())
        if path.exists():
            shutil.copymode(path, file.name)


def _check(path: Path, text: str, fix: str) -> None:
    try:
        found = path.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise TflaunchError(f"cannot read {path}: {error.strerror}", fix) from None
    if found != text:
        raise TflaunchError(f"{path} is out of date: the spec now renders differently", fix)
