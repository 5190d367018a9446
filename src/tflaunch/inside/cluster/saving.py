"""Workers that write to one path. Each saves its own copy of a model, and moves that into place atomically."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType

from tflaunch.inside.cluster.agreeing import agree, is_chief
from tflaunch.inside.compat.protocols import CallbackList, Model
from tflaunch.inside.compat.target import Target
from tflaunch.inside.job import Job
from tflaunch.inside.patches import Feature, Patch


@contextlib.contextmanager
def files_left_to_chief(job: Job, keras: ModuleType, callback_list: CallbackList) -> Iterator[None]:
    """Around the start of a shared fit. Other workers would append each row again, and race to delete the backup."""

    def drop(unwanted: Callable[[object], bool]) -> None:
        if not is_chief(job):
            callback_list.callbacks = [each for each in callback_list.callbacks if not unwanted(each)]

    agree(job, "start", None)  # By now the chief has removed an earlier fit's backup.
    drop(lambda each: isinstance(each, keras.callbacks.CSVLogger) and each.append)
    yield
    drop(lambda each: isinstance(each, keras.callbacks.BackupAndRestore))


def _save_atomically(job: Job, save: Callable[[Model, object], object], model: Model, filepath: object) -> object:
    asks_first = getattr(save, "keywords", {}).get("overwrite") is False
    if not isinstance(filepath, (str, os.PathLike)) or "://" in os.fspath(filepath):
        return save(model, filepath)
    target = Path(filepath)
    if asks_first or not target.parent.is_dir():
        return save(model, filepath)
    # A folder, as a format may write several files beside the one that is named.
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as staging:
        result = save(model, os.path.join(staging, target.name))
        for staged in sorted(Path(staging).rglob("*")):
            final = target.parent / staged.relative_to(staging)
            if staged.is_dir():
                final.mkdir(exist_ok=True)
            else:
                staged.replace(final)
    return result


def atomic_saves(targets: Sequence[Target]) -> Feature:
    return Feature(
        "saving a model from several workers",
        lambda plan: plan.peers,
        tuple(Patch(target, _save_atomically) for target in targets),
    )
