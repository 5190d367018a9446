"""The identity and state of a hand-written loop: what it was given by name, and all else that its body uses."""

from __future__ import annotations

import collections
import io
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tflaunch.inside import snapshot
from tflaunch.inside.compat import checkpoints as compat
from tflaunch.inside.compat.keras3 import Keras3Model
from tflaunch.inside.compat.model import ModelAdapter
from tflaunch.inside.compat.protocols import Variable
from tflaunch.inside.job import Job
from tflaunch.inside.resume import clocks, code, ownership, state, step_trace
from tflaunch.inside.resume import format as checkpoint
from tflaunch.inside.resume.digest import GENERATORS, Digest, config_of, random_state_of, set_random_state
from tflaunch.inside.resume.identity import Identity, checksum
from tflaunch.inside.resume.loop_body import LoopBody
from tflaunch.inside.resume.places import Holder, as_plain
from tflaunch.inside.resume.reach import SET_BY_KERAS, Place, Reach
from tflaunch.inside.resume.side_effects import UNSAVED, Changes

LARGEST_RESULT_ELEMENTS = 1 << 18


class _Finder(Digest):
    """Also notes the things with a state that it comes across."""

    def __init__(self, *values: object, length: int | None = None) -> None:
        self.owners: list[Any] = []
        self.iterators: list[Any] = []
        self.generators: list[Any] = []
        self._in_input = False
        self._models: set[int] = set()
        super().__init__(*values, length=length)

    def add(self, value: Any) -> None:
        if isinstance(value, code.Usage):
            self.usages.append(value)
            return
        before = self._in_input
        is_iterator = isinstance(value, Iterator) and not isinstance(value, io.IOBase)
        if _has_variables(value):
            found: list[Any] | None = self.owners
        else:
            found = self.iterators if is_iterator else self.generators if isinstance(value, GENERATORS) else None
        if found is not None and not before and not any(value is each for each in found):
            found.append(value)
        self._in_input |= is_iterator or isinstance(value, tf.data.Dataset)
        if hasattr(type(value), "layers") and hasattr(value, "get_config"):
            layers = list(value.layers)
            super().add((type(value), config_of(value, {each.name: at for at, each in enumerate(layers)}), *layers))
            self._add_model(value)
        super().add(value)
        self._in_input = before

    def _add_model(self, model: Any) -> None:
        """What `train_on_batch` and `fit` use besides its layers."""
        if id(model) not in self._models:
            self._models.add(id(model))
            public = {name: each for name, each in vars(model).items() if name[0] != "_" and name not in SET_BY_KERAS}
            numbers = [pair for pair in public.items() if isinstance(pair[1], (int, float))]
            parts = [each for each in public.values() if _is_optimizer(each) or ownership.is_users(type(each))]
            super().add((*numbers, *parts, *compat.given_to_compile(model), *compat.layers_of(model)[1:]))


class LoopState:
    def __init__(self, job: Job, numbers: range, named: dict[str, object], body: LoopBody) -> None:
        self._job = job
        self._body = body
        self._count = len(numbers)
        plain = {
            name: each for name, each in named.items() if isinstance(each, (list, dict)) and snapshot.is_plain(each)
        }
        others = {name: each for name, each in named.items() if name not in plain}
        self._found = _Finder(body.usage, *others.values(), *body.used, length=len(numbers))
        self._changes = Changes(job, reach := Reach(body.variables, Holder(named), usages=[body.usage]))
        watched = {id(holder.thing) for holder in reach.holders.values() if holder.names is None}
        for name, value in others.items():
            is_watched = id(value) in watched or isinstance(value, (np.ndarray, set, collections.deque, list))
            if not (is_watched or (found := _Finder(value)).owners or found.iterators or found.generators):
                job.notice(f"warning: tflaunch.steps cannot save `{name}`; keep its state in a tf.Variable or a dict")
        # What the run that was stopped could not save.
        self._unsaved: set[str] = set()
        self._unserializable: set[int] = set()
        self.identity = identity = Identity()
        identity.required["its kind"] = "steps"
        identity.required["its code"] = checksum([numbers.start, numbers.step, *body.instructions])
        identity.add("what it uses", self._found)
        identity.required["what it starts from"] = Digest(plain, body.carried).fixed
        identity.drawn["the values that it tests"] = Digest(body.tested, settings_only=True).fixed
        identity.add_variables("its starting weights", self._variables())
        identity.drawn[UNSAVED] = ""
        if not body.instructions:
            identity.unknown.append("its code")
        if not all(getattr(owner, "built", True) or _is_optimizer(owner) for owner in self._found.owners):
            identity.drawn["its starting weights"] += Digest(state.python_random_state()).fixed

    def capture(self, done: int) -> dict[str, Any]:
        variables, weights = self._variables(), self._weights()
        changes, unsaved = self._changes.capture(self._changes.since_start())
        self._warn_of(unsaved)
        drawn = {**self.identity.drawn, UNSAVED: "some" if self._unsaved and done == self._count else ""}
        return {
            "fit": {**self.identity.as_saved(), "drawn": drawn},
            "epochs": self._count,
            "epoch": done,
            "finished": done == self._count,
            "shapes": state.shapes_of(variables),
            "variables": [variable.numpy() for variable in variables],
            "optimized": [compat.trained_by(owner, weights) for owner in self._found.owners],
            "random": state.random_state(_keras_seeds()),
            "generators": [random_state_of(each) for each in self._found.generators],
            "iterators": [self._position_of(each) for each in self._found.iterators],
            "changes": changes,
            "unsaved": sorted(self._unsaved),
            "draws_unsaved": self._changes.draws_without_variables(),
            "results": dict(_small_values(self._body.results())),
        }

    def build_optimizers(self, saved: dict[str, Any]) -> None:
        """They make their variables at the first step."""
        weights, models_are_built = self._weights(), all(getattr(each, "built", True) for each in self._models())
        for owner, numbers in zip(self._found.owners, saved["optimized"]):
            is_known = numbers and all(number is not None and number < len(weights) for number in numbers)
            if is_known and models_are_built and not compat.trained_by(owner, weights):
                with compat.scope_of(weights[numbers[0]]):
                    owner.build([weights[number] for number in numbers])

    def difference(self, saved: dict[str, Any]) -> str | None:
        return checkpoint.first_difference(
            {"variables": saved["shapes"]}, {"variables": state.shapes_of(self._variables())}
        )

    def restore(self, saved: dict[str, Any], steps_run: int) -> None:
        for iterator, position in zip(self._found.iterators, saved["iterators"]):
            if position is not None:
                compat.restore_iterator(iterator, position.tobytes())
            elif (count := saved["epoch"] - steps_run) > 0:
                self._job.notice(f"skipping {count} items of the loop's {type(iterator).__name__}, one for each step")
                next(itertools.islice(iterator, count - 1, None), None)
        if self._found.has_shuffle and not self._found.iterators:
            self._job.notice(
                "warning: the loop's dataset starts again from its first order; to keep its place, take the batches "
                "from one iterator, as in `batches = iter(dataset.repeat())`"
            )
        for variable, value in zip(self._variables(), saved["variables"]):
            variable.assign(value)
        self._warn_of(saved["unsaved"])
        if steps_run:
            changed = set(self._changes.since_start()) - {Place(*entry["place"]) for entry in saved["changes"]}
            self._warn_of(map(self._changes.reach.label_of, changed))
        if saved["draws_unsaved"] and saved["epoch"] < self._count:
            self._job.notice(step_trace.UNSAVED_DRAWS)
        results = saved["results"].items()
        self._body.assign({name: tf.constant(value) if is_tensor else value for name, (is_tensor, value) in results})
        self._changes.restore(saved["changes"])
        # Workers may each have random numbers of their own, and only the chief's are saved.
        is_saved = not self._job.plan.rank
        for generator, value in zip(self._found.generators if is_saved else (), saved["generators"]):
            set_random_state(generator, value)
        state.restore_random_state(_keras_seeds(), saved["random"], of_input_too=is_saved)

    def _warn_of(self, unsaved: Iterable[str]) -> None:
        self._unsaved.update(unsaved)
        for name in sorted(self._unsaved):
            self._job.notice(
                f"warning: tflaunch.steps cannot save `{name}`, which the loop changes, so a resumed run starts that "
                "again; keep it as numbers, text, arrays or tf.Variables, or make that change between two loops"
            )

    def _position_of(self, iterator: object) -> Any:
        if self._job.peers or id(iterator) in self._unserializable:
            return None
        if (position := compat.serialize_iterator(iterator)) is None:
            self._unserializable.add(id(iterator))
        return position and np.frombuffer(position, np.uint8)

    def _models(self) -> list[Any]:
        return [owner for owner in self._found.owners if not _is_optimizer(owner)]

    def _weights(self) -> list[Variable]:
        return [variable for owner in self._models() for variable in _variables_of(owner)]

    def _variables(self) -> list[Variable]:
        return list({id(each): each for owner in self._found.owners for each in _variables_of(owner)}.values())


def _small_values(values: dict[str, object]) -> Iterator[tuple[str, tuple[bool, object]]]:
    """Each with whether it is a tensor. The lines after a loop may use these, even if no step runs."""
    for name, value in values.items():
        is_small = _elements(value) < LARGEST_RESULT_ELEMENTS
        if is_small and not clocks.is_reading(value) and snapshot.is_plain(plain := as_plain(value)):
            yield name, (isinstance(value, tf.Tensor), plain)


def _elements(value: Any, depth: int = 0) -> int:
    if isinstance(value, (dict, list, tuple)) and depth < snapshot.DEEPEST:
        return sum(_elements(each, depth + 1) for each in (value.values() if isinstance(value, dict) else value))
    return int(np.prod([each or 1 for each in value.shape])) if isinstance(value, (tf.Tensor, np.ndarray)) else 1


def _has_variables(thing: object) -> bool:
    kind = type(thing)
    is_variable = hasattr(kind, "assign") and hasattr(kind, "trainable")
    return is_variable or hasattr(kind, "variables") or isinstance(thing, (tf.random.Generator, tf.train.Checkpoint))


def _is_optimizer(thing: object) -> bool:
    return hasattr(thing, "apply_gradients")


def _variables_of(owner: Any) -> list[Variable]:
    if isinstance(owner, tf.train.Checkpoint):
        parts = (value for name, value in vars(owner).items() if name[0] != "_" and _has_variables(value))
        return [variable for part in parts for variable in _variables_of(part)]
    if isinstance(owner, tf.random.Generator):
        return [owner.state]
    if not hasattr(type(owner), "variables"):
        return [owner]
    try:
        listed = owner.variables() if callable(owner.variables) else owner.variables
    except ValueError:  # Keras 2 says so of a model that is not built.
        return []
    settings = compat.optimizer_settings(owner) if _is_optimizer(owner) else ()
    metrics = [each for metric in owner.metrics for each in metric.variables] if hasattr(owner, "train_step") else []
    return [*listed, *metrics, *(each for each in settings if isinstance(each, tf.Variable))]


def _keras_seeds() -> ModelAdapter | None:
    """An adapter of no model, for Keras 3's global random state."""
    return Keras3Model(None) if hasattr(sys.modules.get("keras"), "random") else None  # type: ignore[arg-type]
