"""What decides a fit's result, as checksums: its step, starting values, input, arguments and callbacks."""

from __future__ import annotations

import collections
import hashlib
import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf

from tflaunch.inside.compat import checkpoints as compat
from tflaunch.inside.compat.model import ModelAdapter
from tflaunch.inside.compat.protocols import Nest, Variable
from tflaunch.inside.resume import code, graphs, ownership
from tflaunch.inside.resume.digest import Digest, config_of, is_drawn

# These change what fit prints or how fast it reads, or are compared in another way.
UNCOMPARED_ARGUMENTS = ("verbose", "workers", "max_queue_size", "use_multiprocessing", "epochs", "callbacks", "self")
INPUT_ARGUMENTS = ("x", "y", "sample_weight")
# What code calls or sets to change the course of training.
STEERING_CALLS = ("assign", "set_value", "set_weights", "load_weights", "apply_gradients", "train_on_batch", "setattr")
STEERED_ATTRIBUTES = ("learning_rate", "lr", "trainable")
SAVES = ("save", "save_weights", "save_model")
USES_OF_A_MODEL = ("model", "evaluate", "predict")
MOST_COUNTERS = 50


class Identity:
    """Each mapping is from an aspect, as a message names it, to its checksum."""

    def __init__(self) -> None:
        # A checkpoint is used only if these are equal.
        self.required: dict[str, str] = {"its seed": str(compat.global_seed())}
        # A finished fit is skipped only if these are equal too. An unfinished one is resumed with a notice.
        self.drawn: dict[str, str] = {}
        # Each callback's own settings. One that differs is mentioned, and does not get the saved state.
        self.callbacks: dict[str, str] = {}
        # The aspects that could not be looked into.
        self.unknown: list[str] = []
        # The script's whole numbers, such as a loop's counter. They only choose between checkpoints that all match.
        self.counters = dict(_counters())
        # The checkpoint of the fit that this job finished before this one.
        self.after: str | None = None

    def as_saved(self) -> dict[str, object]:
        return vars(self)

    def add(self, aspect: str, digest: Digest) -> Digest:
        self.required[aspect], self.drawn[aspect] = digest.fixed, digest.drawn
        if not digest.is_complete:
            self.unknown.append(aspect)
        return digest

    def add_variables(self, aspect: str, variables: Sequence[Variable]) -> None:
        shapes = [(tf.as_dtype(variable.dtype).name, tuple(variable.shape)) for variable in variables]
        # One at a time, as together they may not fit in memory.
        values = [(is_drawn(variable), Digest(np.asarray(variable.numpy())).fixed) for variable in variables]
        fixed, drawn = ([shapes, *(value for chance, value in values if chance is wanted)] for wanted in (False, True))
        self.required[aspect], self.drawn[aspect] = checksum(fixed), checksum(drawn)


class FitIdentity(Identity):
    """It grows in three stages: at the call, as training begins, and at the first step."""

    def __init__(self, adapter: ModelAdapter, arguments: dict[str, Any]) -> None:
        super().__init__()
        self._adapter = adapter
        self._is_steered = False
        # The variables outside the callbacks that these change, which are not saved.
        self.changed_by_callbacks: list[str] = []
        self.has_own_saving_callback = False
        # The callbacks that tell Optuna each epoch's score, and use nothing of the model for that.
        self.reporters: list[Any] = []
        self._compared: set[int] = set()
        self._epochs = arguments["epochs"]
        others = (*UNCOMPARED_ARGUMENTS, *INPUT_ARGUMENTS, "validation_data")
        for name in arguments.keys() - others:
            self.add(f"its {name}", Digest(arguments[name]))
        self.required["its steps_per_execution"] = str(adapter.steps_per_execution())
        self.input = self.add("its input", Digest(*(arguments[name] for name in INPUT_ARGUMENTS), length=self._epochs))
        self.validation = self.add("its validation data", Digest(arguments["validation_data"], length=self._epochs))
        self.drawn["its test_step"] = (
            _method_digest(adapter.model, "test_step") if adapter.overrides("test_step") else ""
        )

    def as_saved(self) -> dict[str, object]:
        return {name: vars(self)[name] for name in ("required", "drawn", "callbacks", "unknown", "counters", "after")}

    def add_start(self, variables: Sequence[Variable], callbacks: Iterable[object]) -> None:
        adapter, kinds = self._adapter, self._adapter.keras.callbacks
        self._compared = set(map(id, variables))
        self.add_variables("its starting weights", variables)
        self.required["its optimizer"] = Digest([(type(each), config_of(each)) for each in adapter.optimizers()]).fixed
        initializers = adapter.held_by_layers(adapter.keras.initializers.Initializer)
        self.required["its initializers"] = Digest(initializers).fixed
        self._add_callbacks(each for each in callbacks if not isinstance(each, (kinds.History, kinds.ProgbarLogger)))

    def _add_callbacks(self, callbacks: Iterable[object]) -> None:
        steering: list[object] = []
        stopping: list[str] = []
        doubtful: list[str] = []
        seen: collections.Counter[str] = collections.Counter()
        for callback in callbacks:
            name, digest = type(callback).__name__, Digest(callback, settings_only=True, length=self._epochs)
            self.callbacks[f"{name} {seen[name]}"] = digest.own
            seen[name] += 1
            usages = [*digest.usages, *_own_usages(callback, self._adapter.keras.callbacks.Callback)]
            mentioned = frozenset().union(*(usage.mentioned for usage in usages))
            self._note_outside_state(callback, digest, mentioned)
            if any(map(_steers, usages)) or self._feeds_training(digest):
                by_script = frozenset().union(*(usage.mentioned for usage in digest.usages))
                steering.append((digest.fixed, {"epochs", "params"} <= by_script and self._epochs))
                doubtful.append(digest.drawn)
                if not digest.is_complete:
                    self.unknown.append(f"its {name}")
            elif any(attribute == "stop_training" for usage in usages for _, attribute in usage.stores):
                stopping.append(digest.fixed)
                doubtful.append(digest.drawn)
            elif not mentioned.isdisjoint(SAVES) or _changed_elsewhere(digest):
                doubtful.append(digest.own)
        self._is_steered = bool(steering)
        self.required["its callbacks"] = checksum(steering)
        self.drawn["the callbacks that may end it"] = checksum(stopping)
        self.drawn["what its callbacks hold"] = checksum(doubtful)

    def _feeds_training(self, callback: Digest) -> bool:
        """Whether it writes the logs, which the history and other callbacks take, or what the input's code reads."""
        usages = (*self.input.usages, *self.validation.usages)
        read = {name for usage in usages for name in (*usage.mentioned, *usage.cells)}
        return any("logs" in usage.changed for usage in callback.usages) or bool(read & _changed_elsewhere(callback))

    def _note_outside_state(self, callback: object, digest: Digest, mentioned: frozenset[str]) -> None:
        own = [id(value) for value in vars(callback).values() if isinstance(value, (list, dict, set))]
        self.changed_by_callbacks += [name for name, value in digest.changed_outside.items() if id(value) not in own]
        self.has_own_saving_callback |= any(not usage.mentioned.isdisjoint(SAVES) for usage in digest.usages)
        if "should_prune" in mentioned and mentioned.isdisjoint(USES_OF_A_MODEL):
            self.reporters.append(callback)
        elif "should_prune" in mentioned:
            self.unknown.append("the scores that it reports")

    def add_step(self, step: Digest, variables: Sequence[Variable], outside: Sequence[Variable]) -> None:
        """`variables` include those that tracing has made. `outside` are the step's others, which the model lacks."""
        self.add("its training step", step)
        layers = [layer for layer in self._adapter.layers() if hasattr(layer, "get_vocabulary")]
        self.required["its vocabulary"] = checksum([list(map(str, each.get_vocabulary())) for each in layers])
        self.add_variables("the weights that it builds", [each for each in variables if id(each) not in self._compared])
        self.add_variables(aspect := "the variables outside its model", outside)
        if self._is_steered:  # A callback may have set them by now, but not in a run that resumes.
            self.drawn[aspect] += self.required.pop(aspect)

    def add_untraced_step(self) -> None:
        """For a step that runs eagerly, or under the script's strategy: the model's configuration and code."""
        model, layers = self._adapter.model, list(self._adapter.layers())
        numbers = {layer.name: number for number, layer in enumerate(layers)}
        compiled = [getattr(model, name, None) for name in ("loss", "loss_weights")]
        weights: dict[str, object] = getattr(model, "get_compile_config", dict)() or {}
        own = [{name: each for name, each in vars(model).items() if isinstance(each, (int, float)) and name[0] != "_"}]
        own[0].pop("stop_training", None)
        parts = [type(model), config_of(model, numbers), *layers[1:], *compiled, weights.get("loss_weights"), *own]
        self.add("its model", Digest(*parts, self._adapter.held_by_layers(self._adapter.keras.losses.Loss)))
        self.add("its metrics or losses", Digest(compat.given_to_compile(model)))
        if not all(getattr(layer, "built", True) for layer in layers):
            self.drawn["its starting weights"] += Digest(random.getstate()).fixed

    def add_first_batch(self, batch: Nest) -> None:
        """Python code may read anything at all, so what it has yielded counts as well."""
        self.drawn["its first batch"] = Digest(batch).fixed
        # Augmentation in threads need not repeat even with a seed, so only the targets have to.
        if compat.global_seed() is not None and isinstance(batch, tuple) and batch[1:]:
            self.required["its first batch"] = Digest(batch[1]).fixed


class StepDigest(Digest):
    """The checksum of a step's graph. Its variables are compared apart."""

    def add(self, value: Any) -> None:
        if isinstance(value, tf.Graph):
            graphs.add_graph(self, value, with_variables=False)
        else:
            super().add(value)


def checksum(plain: object) -> str:
    return hashlib.sha256(repr(plain).encode()).hexdigest()[:32]


def _method_digest(owner: object, name: str) -> str:
    """Of its code, and the owner's plain settings that this names."""
    digest = Digest(getattr(type(owner), name))
    mentioned = frozenset().union(*(usage.mentioned for usage in digest.usages))
    settings = [
        pair for pair in vars(owner).items() if pair[0] in mentioned and type(pair[1]) in (int, float, str, bool)
    ]
    return checksum([digest.fixed, settings])


def _own_usages(callback: object, base: type) -> Iterator[code.Usage]:
    for kind in type(callback).__mro__:
        if kind not in base.__mro__:
            yield from (code.usage_of(method.__code__) for method in code.methods_of(kind))


def _steers(usage: code.Usage) -> bool:
    stores = (pair for pair in usage.stores if pair[0] != "self" and pair[1] != "stop_training")
    sets = any(owner in ("model", "optimizer") or name in STEERED_ATTRIBUTES for owner, name in stores)
    return sets or any(name.startswith(STEERING_CALLS) for name in usage.mentioned)


def _changed_elsewhere(callback: Digest) -> set[str]:
    """The names of the variables, and of other objects' attributes, that the script's code in it changes."""
    attributes = (pair for usage in callback.usages for pair in usage.stores | usage.mutated)
    return {*callback.changed_outside, *(name for owner, name in attributes if owner != "self")}


def _counters() -> Iterator[tuple[str, int]]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if ownership.is_users_file(frame.f_code.co_filename):
            numbers = [pair for pair in list(frame.f_locals.items()) if type(pair[1]) is int]
            yield from ((f"{frame.f_code.co_name}.{name}", value) for name, value in numbers[:MOST_COUNTERS])
        frame = frame.f_back
