"""The identity and state of a hand-written loop: what it was given by name, and all else that its body uses."""

from __future__ import annotations

import io
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tflaunch.inside import snapshot
from tflaunch.inside.compat import checkpoints as compat
from tflaunch.inside.compat.keras3 import Keras3Model
from tflaunch.inside.compat.model import ModelAdapter
from tflaunch.inside.compat.protocols import Variable
from tflaunch.inside.job import Job
from tflaunch.inside.resume import clocks, state
from tflaunch.inside.resume import format as checkpoint
from tflaunch.inside.resume.callbacks import as_plain
from tflaunch.inside.resume.digest import GENERATORS, Digest, config_of, random_state_of, set_random_state
from tflaunch.inside.resume.identity import Identity, checksum
from tflaunch.inside.resume.loop_body import LoopBody

LARGEST_RESULT_ELEMENTS = 1 << 18


class _Finder(Digest):
    """Also notes the things with a state that it comes across."""

    def __init__(self, *values: object) -> None:
        self.owners: list[Any] = []
        self.iterators: list[Any] = []
        self.generators: list[Any] = []
        self._in_input = False
        super().__init__(*values)

    def add(self, value: Any) -> None:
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
        super().add(value)
        self._in_input = before


class LoopState:
    def __init__(self, job: Job, numbers: range, named: dict[str, object], body: LoopBody) -> None:
        self._job = job
        self._body = body
        self._count = len(numbers)
        # Lists and dicts of plain data, such as a history of losses, are saved only if they are named.
        self._plain: dict[str, Any] = {
            name: each for name, each in named.items() if isinstance(each, (list, dict)) and snapshot.is_plain(each)
        }
        named = {name: each for name, each in named.items() if name not in self._plain}
        for name, value in named.items():
            if not ((found := _Finder(value)).owners or found.iterators or found.generators):
                job.notice(f"warning: tflaunch.steps cannot save `{name}`; keep its state in a tf.Variable or a dict")
        self._found = _Finder(*named.values(), *body.used)
        carried = {**self._found.changed_outside, **body.carried}
        for name in (name for name, value in carried.items() if id(value) not in map(id, self._plain.values())):
            job.notice(
                f"warning: tflaunch.steps does not save `{name}`, which the loop changes, so a resumed run starts "
                "that again; to have it saved, keep it in a list, a dict or a tf.Variable, and name that in the call"
            )
        self._unserializable: set[int] = set()
        self.identity = identity = Identity()
        identity.required["its kind"] = "steps"
        identity.required["its code"] = checksum([numbers.start, numbers.step, body.instructions])
        identity.add("what it uses", self._found)
        identity.required["what it starts from"] = Digest(self._plain, body.carried).fixed
        identity.drawn["the values that it tests"] = Digest(body.tested, settings_only=True).fixed
        identity.add_variables("its starting weights", self._variables())
        identity.unknown += [f"`{name}`" for name in body.carried if name in body.assigned]
        if not body.instructions:
            identity.unknown.append("its code")
        if not all(getattr(owner, "built", True) or _is_optimizer(owner) for owner in self._found.owners):
            identity.drawn["its starting weights"] += Digest(state.python_random_state()).fixed

    def capture(self, done: int) -> dict[str, Any]:
        variables, weights = self._variables(), self._weights()
        return {
            "fit": self.identity.as_saved(),
            "epochs": self._count,
            "epoch": done,
            "finished": done == self._count,
            "shapes": state.shapes_of(variables),
            "variables": [variable.numpy() for variable in variables],
            "optimized": [compat.trained_by(owner, weights) for owner in self._found.owners],
            "random": state.random_state(_keras_seeds()),
            "generators": [random_state_of(each) for each in self._found.generators],
            "iterators": [self._position_of(each) for each in self._found.iterators],
            "plain": {name: self._copy_of(name) for name in self._plain},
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
        for name, held in self._plain.items():
            if saved["plain"].get(name) is not None:
                held.clear()
                (held.extend if isinstance(held, list) else held.update)(saved["plain"][name])
        results = saved["results"].items()
        self._body.assign({name: tf.constant(value) if is_tensor else value for name, (is_tensor, value) in results})
        # Workers may each have random numbers of their own, and only the chief's are saved.
        is_saved = not self._job.plan.rank
        for generator, value in zip(self._found.generators if is_saved else (), saved["generators"]):
            set_random_state(generator, value)
        state.restore_random_state(_keras_seeds(), saved["random"], of_input_too=is_saved)

    def _copy_of(self, name: str) -> object:
        if snapshot.is_plain(plain := as_plain(self._plain[name])):
            return plain
        self._job.notice(f"warning: tflaunch.steps cannot save `{name}`; keep only numbers, text and arrays in it")
        return None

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
    return [*listed, *(each for each in settings if isinstance(each, tf.Variable))]


def _keras_seeds() -> ModelAdapter | None:
    """An adapter of no model, for Keras 3's global random state."""
    return Keras3Model(None) if hasattr(sys.modules.get("keras"), "random") else None  # type: ignore[arg-type]
