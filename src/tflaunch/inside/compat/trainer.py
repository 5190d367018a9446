"""The loops and callbacks of a Keras. Keras 2 and Keras 3 give them the same names."""

from __future__ import annotations

from collections.abc import Callable

from tflaunch.inside.compat.model import Mode
from tflaunch.inside.compat.target import Target


class Trainer:
    def __init__(self, package: str) -> None:
        def method(name: str) -> Target:
            return Target(f"{package}:Model.{name}", parameters="self")

        self.loops = {Mode.TRAIN: method("fit"), Mode.TEST: method("evaluate"), Mode.PREDICT: method("predict")}
        self.single_batches = tuple(method(f"{mode.value}_on_batch") for mode in Mode)
        self.make_function = {mode: method(f"make_{mode.value}_function") for mode in (Mode.TRAIN, Mode.TEST)}
        self.new_metric = Target(f"{package}:metrics.Metric.__init__", parameters="self")
        self.callback_events = {
            event: Target(f"{package}:callbacks.CallbackList.{event}", parameters=f"self {argument}")
            for stage, argument in (("train", "logs"), ("epoch", "epoch"), ("train_batch", "batch"))
            for event in (f"on_{stage}_begin", f"on_{stage}_end")
        }


def is_validation(evaluate: Callable[..., object]) -> bool:
    """Whether this call of `evaluate`, with its arguments bound, is the one that `fit` makes after an epoch."""
    return bool(getattr(evaluate, "keywords", {}).get("_use_cached_eval_dataset"))
