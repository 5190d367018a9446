"""One trial of a sweep, as a job of its own."""

from __future__ import annotations

import os

from msgspec.structs import replace

from tflaunch.launch.acquire import host_for
from tflaunch.launch.target import Target
from tflaunch.plan.visibility import find_visibility
from tflaunch.protocol.errors import UsageError
from tflaunch.spec.load import LoadedSpec
from tflaunch.spec.model import Gpus
from tflaunch.spec.sweep import Sweep, Trial, placeholders_in


def numbered_trial(loaded: LoadedSpec, number: str) -> Trial:
    size = loaded.spec.sweep.size
    if not size:
        raise UsageError(f"there is no trial {number}, as the spec has no `sweep`", "add `sweep: {over: {lr: [1, 2]}}`")
    if number not in map(str, range(size)):
        raise UsageError(f"there is no trial {number!r}: the sweep's trials are 0 to {size - 1}")
    return loaded.spec.sweep.trial(int(number))


def with_one_gpu_by_default(loaded: LoadedSpec) -> LoadedSpec:
    """Without a `gpus` key, a trial takes one GPU where a plain run takes all. With no GPU, both use the CPU."""
    if loaded.spec.gpus:
        return loaded
    visibility = find_visibility(host_for(loaded, os.environ), os.environ)
    has_gpu = len(visibility.outside) < len(visibility.host.devices)
    return replace(loaded, spec=replace(loaded.spec, gpus=Gpus())) if has_gpu else loaded


def for_trial(loaded: LoadedSpec, target: Target, trial: Trial) -> tuple[LoadedSpec, Target]:
    """The spec and the command with the trial's values filled in, and with its own folders."""
    spec = loaded.spec
    spec = replace(
        spec,
        sweep=Sweep(),
        env={name: trial.fill(value) for name, value in spec.env.items()},
        checkpoint=replace(spec.checkpoint, dir=within(spec.checkpoint.dir, trial)),
        # Trials are meant to differ.
        report=replace(spec.report, dir=within(spec.report.dir, trial), baseline=None),
    )
    return replace(loaded, spec=spec, trial=trial), replace(target, arguments=tuple(map(trial.fill, target.arguments)))


def within(folder: str | None, trial: Trial) -> str | None:
    return folder and os.path.join(folder, trial.folder)


def refuse_placeholders(loaded: LoadedSpec, target: Target) -> None:
    """A plain run would hand the program the text {lr}."""
    spec = loaded.spec
    for name in sorted(placeholders_in([*target.arguments, *spec.env.values()]).intersection(spec.sweep.over)):
        raise UsageError(
            f"{{{name}}} has a value only in a trial of the sweep",
            "use `tflaunch sweep` for all trials, or `tflaunch run --trial 0` for one",
        )
