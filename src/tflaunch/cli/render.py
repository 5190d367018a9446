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
from tflaunch.protocol.project import find_project
from tflaunch.render.header import deploy_settings, fuller_command, is_same, rendered_files
from tflaunch.render.manifest import RENDERERS, render
from tflaunch.spec.deploy_kinds import is_in_a_registry
from tflaunch.spec.load import DEFAULT_NAME, SpecOptions, load_spec
from tflaunch.spec.rendered import RENDER_AGAIN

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
@click.argument("target", type=click.Choice(list(RENDERERS), case_sensitive=False), required=False)
@spec_options
@click.option("-o", "--output", metavar="FILE", default="-", help="Write to this file instead of standard output.")
@click.option("--all", "every", is_flag=True, help="Render again every file of the project that tflaunch rendered.")
@click.option("--check", is_flag=True, help="With -o or --all: write nothing; exit with 1 if a file is out of date.")
@click.option("--cdi", is_flag=True, help="compose: request GPUs by their CDI names, as Podman needs.")
@click.option(
    "--override", is_flag=True, help="compose: write an override file whose GPUs replace those of the main file."
)
@click.option("--dra", is_flag=True, help="k8s: request GPUs with a resource claim (DRA) instead of the device plugin.")
def command(
    target: str | None,
    options: SpecOptions,
    every: bool,
    check: bool,
    output: str,
    words: tuple[str, ...],
    **flags: bool,
) -> int:
    """Write a file for Compose, Kubernetes, Slurm or CI.

    The job runs what follows `--`, or else the spec's deploy.command.
    """
    if every:
        if target or words or output != "-" or any(flags.values()) or options != SpecOptions():
            raise click.UsageError("--all takes each file's options from its header, and only --check besides.")
        return _render_all(check)
    if not target:
        raise click.UsageError(f"Name a target ({', '.join(RENDERERS)}), or give --all.")
    # The file's header and its job must have all that shaped it.
    options = replace(options, gpus=options.gpus or os.environ.get("TFLAUNCH_GPUS") or None, command=words)
    _render_one(target, options, output, check, flags)
    return 0


def _render_all(check: bool) -> int:
    root = Path(find_project(os.getcwd()) or os.getcwd())
    checkout = Path(find_project(str(root), mark=".git") or root)
    # In a repository of several projects, the CI files lie above this one.
    above = [checkout / name for name in (".github", ".gitlab") if checkout != root]
    files = {path: words for folder in (root, *above) for path, words in rendered_files(folder)}
    if not files:
        raise UsageError(f"found no file that tflaunch rendered in {root}", "run this in the project's folder")
    statuses = []
    for path, words in files.items():
        name = os.path.relpath(path)
        try:
            statuses.append(_render_again(name, words[2:], check, root))
        except (TflaunchError, click.ClickException) as error:
            say(f"error: {name}: {error}\n  If you have no use for {name}, delete it.")
            statuses.append(error.status if isinstance(error, TflaunchError) else UsageError.status)
    return max(statuses)


def _render_again(name: str, words: list[str], check: bool, root: Path) -> int:
    given = command.make_context("render", words).params
    if not given["target"]:
        raise UsageError("its header names no target", "render it by hand")
    spec = os.path.normpath(os.path.join(os.path.dirname(name), given["spec"] or DEFAULT_NAME))
    if given["output"] == "-" and not os.path.exists(spec):  # It was saved from standard output, in another folder.
        spec = os.path.relpath(root / (given["spec"] or DEFAULT_NAME))
    options = SpecOptions(spec, given["profile"], given["gpus"], given["settings"], command=given["words"])
    flags = [flag for flag in TARGET_OF_FLAG if given[flag]]
    text, notices = render(given["target"], load_spec(options, {}), options, Path(name), flags)
    if is_same(_read(Path(name)), text):
        return 0
    if check:
        say(f"{name} is out of date; to renew it, {RENDER_AGAIN}")
        return 1
    _write(name, text)
    say("\n  ".join([f"wrote {name}", *notices]))
    return 0


def _render_one(target: str, options: SpecOptions, output: str, check: bool, flags: dict[str, bool]) -> None:
    path = Path(output)
    flags["override"] |= target == "compose" and ".override." in path.name
    chosen = [flag for flag in TARGET_OF_FLAG if flags[flag]]
    for flag in chosen:
        if TARGET_OF_FLAG[flag] != target:
            raise click.UsageError(f"--{flag} is for `render {TARGET_OF_FLAG[flag]}`.")
    if check and output == "-":
        raise click.UsageError("--check needs -o FILE, the file to check.")
    script = next((Path(word) for word in options.command[:1] if word.endswith(".py")), None)
    loaded = load_spec(options, os.environ, script)
    if loaded.source and os.path.realpath(loaded.source) == os.path.realpath(path):
        raise UsageError(f"{output} is the spec itself", "give -o another name")
    streamed = _is_stream(output)
    main_file = path.with_name(path.name.replace(".override.", "."))
    settings = [] if streamed else deploy_settings(main_file, target) or deploy_settings(path, target)
    # Without those that `init` has set, the job would run another image's code, or keep its results elsewhere.
    if kept := [each for each in settings if each.partition("=")[0] not in loaded.places]:
        options = replace(options, settings=(*kept, *options.settings))
        loaded = load_spec(options, os.environ, script)
    text, notices = render(target, loaded, options, None if streamed else path, chosen)
    earlier = None if streamed else fuller_command(path, text)
    keep = f"to keep them, run this in the file's folder: {earlier}"
    if check:
        fix = "run this command again without --check"
        if earlier:
            fix = f"it was rendered with options that this command lacks; {keep}"
        if not is_same(_read(path, fix), text):
            raise TflaunchError(f"{path} is out of date: the spec now renders differently", fix)
        return
    if earlier:
        say(f"warning: {output} was rendered with options that this command lacks, and now loses them\n  fix: {keep}")
    if kept:
        say(f"{output} keeps {', '.join(kept)}; --set or the spec replaces each")
    for notice in notices:
        say(notice)
    if target == "k8s" and not is_in_a_registry(image := loaded.spec.deploy.image):
        cause = f"{loaded.where('deploy.image')}: {image} names no registry, so a cluster cannot pull it"
        say(f"warning: {cause}\n  fix: push the image, and put its full name in deploy.image")
    _write(output, text)


def _is_stream(output: str) -> bool:
    return output == "-" or (os.path.exists(output) and not os.path.isfile(output))


def _write(output: str, text: str) -> None:
    try:
        if _is_stream(output):
            with click.open_file(output, "wb") as stream:
                stream.write(text.encode())
                stream.flush()
            return
        path = Path(os.path.realpath(output))
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(text.encode())
            if path.exists():
                shutil.copymode(path, file.name)
    except OSError as error:
        raise TflaunchError(f"cannot write {output}: {error.strerror}") from None


def _read(path: Path, fix: str = "") -> str:
    try:
        return path.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise TflaunchError(f"cannot read {path}: {error.strerror}", fix) from None
