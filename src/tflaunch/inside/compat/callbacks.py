"""The callback events that progress is read from. Keras 2 and Keras 3 have the same ones."""

from __future__ import annotations

import functools

from tflaunch.inside.compat.target import Target

PARAMETERS = {"train": "self logs", "epoch": "self epoch logs", "train_batch": "self batch logs"}


@functools.lru_cache(maxsize=None)
def event(package: str, stage: str, end: str) -> Target:
    """`package` is keras or tf_keras."""
    return Target(f"{package}:callbacks.CallbackList.on_{stage}_{end}", parameters=PARAMETERS[stage])
