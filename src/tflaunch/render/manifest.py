"""A manifest as a whole file, headed by the command that renders it again."""

from __future__ import annotations

import contextlib
import itertools
import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from tflaunch.render.ci import render_github, render_gitlab
from tflaunch.render.compose import render_compose
from tflaunch.render.dependencies.system import notice_if_not_installed
from tflaunch.render.k8s import render_k8s
from tflaunch.render.slurm import render_slurm
from tflaunch.render.workload import Workload
from tflaunch.spec.load import DEFAULT_NAME, LoadedSpec, SpecOptions

RENDERERS: dict[str, Callable[..., str]] = {
    "compose": render_compose,
    "k8s": render_k8s,
    "slurm": render_slurm,
    "github": render_github,
    "gitlab": render_gitlab,
}
HEADER = "# Edit the spec, not this file. Rendered in this folder by: "


def render(
    target: str, loaded: LoadedSpec, options: SpecOptions, folder: Path, flags: Sequence[str] = ()
) -> tuple[str, list[str]]:
    """The text of a file that will lie in `folder`, and what the user should know about it."""
    job = Workload(loaded, Path(os.path.abspath(folder)))
    notice_if_not_installed(job)
    body = RENDERERS[target](job, **dict.fromkeys(flags, True))
    spec = os.path.relpath(loaded.source, folder) if loaded.source and os.path.isfile(loaded.source) else None
    given = [("spec", None if spec == DEFAULT_NAME else spec), ("profile", loaded.profile), ("gpus", options.gpus)]
    given += [("set", setting) for setting in options.settings]
    words = [word for name, value in given if value for word in (f"--{name}", value)]
    words += ["--", *options.command] * bool(options.command)
    command = shlex.join(["tflaunch", "render", target, *(f"--{flag}" for flag in flags), *words])
    missing = [f"there is no {DEFAULT_NAME} here, so this is for an empty spec"] * (loaded.source is None)
    # A line break would end the comment.
    one_line = "".join(sign if sign.isprintable() else ascii(sign)[1:-1] for sign in command)
    start = body.index("\n") + 1 if body.startswith("#!") else 0
    text = f"{body[:start]}{HEADER}{one_line}\n{body[start:]}"
    return text, [*loaded.warnings, *missing, *dict.fromkeys(job.notices)]


def fuller_command(path: Path, text: str) -> str | None:
    """The command that rendered the file at `path`, if it had options that the one which rendered `text` lacks."""
    with contextlib.suppress(OSError, ValueError):
        old, new = _command_in(path.read_text("utf-8-sig")), _command_in(text)
        if old[:3] == new[:3] and _option_names(old) - _option_names(new):
            return shlex.join([*old[:3], "-o", path.name, *old[3:]])
    return None


def _command_in(text: str) -> list[str]:
    return shlex.split(text.partition(HEADER)[2].partition("\n")[0])


def _option_names(words: list[str]) -> set[str]:
    """A --set is known by its key, and the job's command by `--`."""
    options = words[: words.index("--") + 1] if "--" in words else words
    keys = {word.partition("=")[0] for before, word in itertools.pairwise(options) if before == "--set"}
    return keys | {word for word in options if word.startswith("--")}
