"""What progress is read from: the callback events, which Keras 2 and Keras 3 share, and the fetching of a batch."""

from __future__ import annotations

import functools

from tflaunch.inside.compat.target import Target

FETCHES = tuple(
    Target(f"tensorflow.python.data.ops.iterator_ops:OwnedIterator.{name}", parameters="self")
    for name in ("__next__", "get_next_as_optional")
)


@functools.lru_cache(maxsize=None)
def event(package: str, stage: str, end: str) -> Target:
    """`package` is keras or tf_keras."""
    number = "epoch" if stage == "epoch" else "batch" if stage.endswith("_batch") else ""
    return Target(f"{package}:callbacks.CallbackList.on_{stage}_{end}", parameters=f"self {number} logs")
