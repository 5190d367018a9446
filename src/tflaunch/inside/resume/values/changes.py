"""What training changes in the script's own values: finding it by comparing them, saving it, and putting it back."""

from __future__ import annotations

import ast
import collections
import contextlib
import copy
import datetime
import functools
import itertools
import pathlib
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from tflaunch.inside import snapshot
from tflaunch.inside.compat import checkpoints as compat
from tflaunch.inside.compat.checkpoints import KERAS_SETTINGS
from tflaunch.inside.compat.protocols import Variable
from tflaunch.inside.job import Job
from tflaunch.inside.ownership import is_projects
from tflaunch.inside.resume.values.digest import GENERATORS, is_variable, random_state_of
from tflaunch.inside.resume.values.reach import (
    MISSING,
    Holder,
    Place,
    Reach,
    attributes_of,
    checksum_of,
)
from tflaunch.protocol.errors import SpecError

# A saved value that is not plain data is a tuple of TAG, its kind and its parts.
TAG = "tflaunch"
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str, type(None))}
_MAKERS: dict[str, Callable[..., object]] = {
    "tensor": tf.constant,
    "set": set,
    "frozenset": frozenset,
    "deque": collections.deque,
    "Counter": collections.Counter,
    "OrderedDict": collections.OrderedDict,
    "defaultdict": lambda items, factory: collections.defaultdict(_FACTORIES[factory] if factory else None, items),
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    "timedelta": datetime.timedelta,
    "path": pathlib.Path,
    "count": itertools.count,
}


class Unsavable(Exception):
    pass


class Lost:
    """Stands where the stopped run had a value that could not be saved. Most are assigned again before any use."""

    def __init__(self, fail: Callable[[], NoReturn]) -> None:
        self._fail = fail

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Libraries look for their own marks on every variable.
            raise AttributeError(name)
        self._fail()


_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or"
_USES = "call bool len iter next getitem setitem contains enter eq lt le gt ge str format float int index array neg"
for _name in (*_USES.split(), *_OPERATORS.split(), *(f"r{each}" for each in _OPERATORS.split())):
    setattr(Lost, f"__{_name}__", lambda self, *_, **__: self._fail())


class Changes:
    """Compares the values with those that they had when it was made."""

    def __init__(self, job: Job, reach: Reach) -> None:
        self._job = job
        self.reach = reach
        self.first = reach.values()
        self.start = self.states()
        # What a signal handler sets belongs to one process.
        self.of_handlers: set[Place] = set()

    def states(self, places: Iterable[Place] | None = None) -> dict[Place, object]:
        values = self.reach.values(places).items()
        return {place: self.reach.state_of(value) for place, value in values if value is not MISSING}

    def since(self, before: dict[Place, object]) -> list[Place]:
        after = self.states()
        changed = (place for place in {**before, **after} if before.get(place) != after.get(place))
        return [place for place in changed if place not in self.of_handlers]

    @contextlib.contextmanager
    def in_handler(self) -> Iterator[None]:
        before = self.states()
        try:
            yield
        finally:
            self.of_handlers.update(self.since(before))

    def is_keras_setting(self, place: Place) -> bool:
        """It takes effect through Keras, and cannot simply be put back."""
        return self.reach.holders[place.path].is_keras and place.name in KERAS_SETTINGS

    def is_read_by(self, traced: Reach, place: Place) -> bool:
        """Whether a trace may have been made with the value that this place started with."""
        holder = self.reach.holders[place.path]
        thing = holder.thing.f_globals if isinstance(holder.thing, types.FrameType) else holder.thing
        is_named = place.name in traced.names or not hasattr(thing, "__dict__") or holder.is_from_library
        is_cell = isinstance(holder.thing, types.FrameType) and any(
            isinstance(each.thing, types.CellType) and each.label == place.name for each in traced.holders.values()
        )
        is_reached = traced.has(thing, place.name) or (holder.is_from_library and traced.holds(thing))
        return place in self.first and (is_cell or (is_named and is_reached))

    def capture(self, places: Iterable[Place], *, keep_live: bool = False) -> list[dict[str, Any]]:
        """With `keep_live`, a file or the like that has been opened is left to each process."""
        entries = []
        for place, value in self.reach.values(places).items():
            first, holder = self.first.get(place, MISSING), self.reach.holders[place.path]
            entry: dict[str, Any] = {"place": tuple(place), "label": self.reach.label_of(place)}
            entry["start"] = repr(self.start.get(place)) if snapshot.is_plain(first) else ""
            try:
                entry.update(
                    {} if value is MISSING else {"value": self._frozen(value, first), "in_place": value is first}
                )
            except (Unsavable, RecursionError):
                is_internal = holder.is_from_library and hasattr(type(holder.thing), "on_epoch_end")
                if is_internal or (keep_live and checksum_of(value, self.reach) is None):
                    continue
                entry["lost"] = True
            entries.append(entry)
        return entries

    def place_of(self, entry: dict[str, Any]) -> Place | None:
        """After an edit, or from an earlier release, the way to it may differ."""
        path, name = entry["place"]
        if path in self.reach.holders:
            return Place(path, name)
        alike = [
            Place(at, name) for at, holder in self.reach.holders.items() if holder.label_of(name) == entry["label"]
        ]
        alike = [place for place in alike if place in self.first] or alike
        return alike[0] if len(alike) == 1 else None

    def restore(self, entries: Iterable[dict[str, Any]], *, lost_too: bool = True) -> None:
        for entry in entries:
            label, place = entry["label"], self.place_of(entry)
            # Only the first worker's values are saved, and another may have its own, such as its rows.
            if place and self._job.plan.rank and entry["start"] not in ("", repr(self.start.get(place))):
                place = None
            if not place:
                self._job.notice(f"warning: `{label}` is not restored, as it started differently in the save")
                continue
            holder, present = self.reach.holders[place.path], self.reach.values([place])[place]
            if "value" in entry:
                self._put_back(holder, place.name, present, entry)
            elif "lost" not in entry:
                if present is not MISSING:
                    with contextlib.suppress(ValueError):  # From Python 3.13 on, a local variable cannot be removed.
                        holder.set(place.name, MISSING)
            elif self._job.plan.on_change == "resume":
                self._job.notice(f"warning: `{label}` could not be saved, so it starts again")
            elif lost_too:
                holder.set(place.name, Lost(functools.partial(self._fail, label)))

    def _put_back(self, holder: Holder, name: object, present: Any, entry: dict[str, Any]) -> None:
        """Into the object that is there, if the stopped run changed that, as the script may hold it elsewhere too."""
        value = self._thawed(entry["value"], present)
        is_alike = entry["in_place"] and value is not present
        if is_alike and isinstance(present, np.ndarray) and present.shape == np.shape(value):
            present[...] = value
        elif is_alike and isinstance(present, (list, collections.deque, dict, set)) and isinstance(value, Iterable):
            present.clear()
            present.extend(value) if isinstance(present, (list, collections.deque)) else present.update(value)
        elif is_alike and isinstance(present, GENERATORS) and type(value) is type(present):
            _set_random_state(present, random_state_of(value))
        else:
            holder.set(name, value)

    def _fail(self, label: str) -> NoReturn:
        self._job.fail(
            SpecError(
                f"the resumed run needs `{label}`, which training had changed to something that cannot be saved",
                "keep it as numbers, text, arrays or tf.Variables; add --fresh to start again, or --resume to go on "
                "with the value that it starts with",
            )
        )

    def _frozen(self, value: Any, first: object = MISSING, depth: int = 0) -> object:
        """A copy as plain data, as it is written while training goes on."""
        kind = type(value)
        if depth > snapshot.DEEPEST // 2:
            raise Unsavable
        inner = functools.partial(self._frozen, depth=depth + 1)
        is_data = isinstance(value, (list, tuple, set, collections.deque, np.ndarray, tf.Tensor, *GENERATORS))
        if value is not first and id(value) in self.reach.paths and (self.reach.holds(value) or not is_data):
            return TAG, "same", self.reach.paths[id(value)]
        if isinstance(value, dict):
            items = {inner(key): inner(item) for key, item in list(value.items())}
            if kind is dict or value is first:
                return items
            factory = getattr(getattr(value, "default_factory", None), "__name__", "")
            if kind.__module__ == "collections" and factory in ("", *_FACTORIES):
                return (TAG, kind.__name__, items, *([factory] if kind is collections.defaultdict else []))
        elif isinstance(value, list) or kind is tuple:
            return (tuple if kind is tuple else list)(map(inner, list(value)))
        elif kind in (set, frozenset, collections.deque):
            return (TAG, kind.__name__, list(map(inner, value)), *([value.maxlen] if hasattr(value, "maxlen") else []))
        elif isinstance(value, tf.Tensor) and hasattr(value, "numpy") and value.dtype not in (tf.resource, tf.variant):
            return TAG, "tensor", value.numpy()
        elif isinstance(value, GENERATORS):
            return TAG, "generator", random_state_of(value), kind.__name__
        elif kind in (datetime.datetime, datetime.date):
            return TAG, kind.__name__, value.isoformat()
        elif kind is datetime.timedelta:
            return TAG, "timedelta", value.days, value.seconds, value.microseconds
        elif kind is itertools.count:
            return (TAG, "count", *ast.literal_eval(f"[{repr(value)[len('count(') : -1]}]"))
        elif isinstance(value, pathlib.Path):
            return TAG, "path", str(value)
        elif snapshot.is_plain(value):
            return np.array(value) if isinstance(value, np.ndarray) else value
        elif _is_only_data(kind):
            parts = list(value) if isinstance(value, tuple) else attributes_of(value)
            return TAG, "object", inner(parts), kind.__module__, kind.__name__
        raise Unsavable

    def _thawed(self, saved: Any, present: object = None) -> Any:
        if isinstance(saved, dict):
            return {self._thawed(key): self._thawed(item) for key, item in saved.items()}
        if not isinstance(saved, (list, tuple)):
            return copy.copy(saved)
        if not (isinstance(saved, tuple) and saved[:1] and isinstance(saved[0], str) and saved[0] == TAG):
            return type(saved)(map(self._thawed, saved))
        kind, parts = saved[1], self._thawed(saved[2:])
        if kind == "same":
            return self.reach.things.get(parts[0], Lost(functools.partial(self._fail, parts[0].rpartition("/")[2])))
        if kind == "generator":
            return _generator_at(parts[0], parts[1] or type(present).__name__)
        return _object_of(*parts) if kind == "object" else _MAKERS[kind](*parts)


def variables_in(owner: Any) -> list[Variable]:
    if isinstance(owner, tf.train.Checkpoint):
        parts = (value for name, value in vars(owner).items() if name[0] != "_")
        return [
            each
            for part in parts
            if is_variable(part) or hasattr(type(part), "variables")
            for each in variables_in(part)
        ]
    if isinstance(owner, tf.random.Generator):
        return [owner.state]
    if not hasattr(type(owner), "variables"):
        return [owner]
    try:
        listed = owner.variables() if callable(owner.variables) else owner.variables
    except ValueError:  # Keras 2 says so of a model that is not built.
        return []
    settings = compat.optimizer_settings(owner) if hasattr(owner, "apply_gradients") else ()
    metrics = [each for metric in owner.metrics for each in metric.variables] if hasattr(owner, "train_step") else []
    return [*listed, *metrics, *(each for each in settings if isinstance(each, tf.Variable))]


def _is_only_data(kind: type) -> bool:
    """A named tuple or a class of the project's that a rerun finds by its name."""
    is_found = getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind
    bases = (base for base in kind.__mro__ if base not in (object, tuple))
    return kind is types.SimpleNamespace or (is_found and kind is not object and all(map(is_projects, bases)))


def _object_of(parts: Any, module: str, name: str) -> object:
    kind: Any = getattr(sys.modules.get(module), name, object)
    if not _is_only_data(kind):
        raise SpecError(f"a checkpoint holds a {module}.{name}, which the project no longer has", "add --fresh")
    if issubclass(kind, tuple):
        return tuple.__new__(kind, parts)
    thing = (kind if kind is types.SimpleNamespace else object).__new__(kind)
    for attribute, value in parts.items():
        object.__setattr__(thing, attribute, value)
    return thing


def _generator_at(state: Any, kind: str) -> object:
    generator: object = random.Random(0)
    if isinstance(state, dict):
        bits = getattr(np.random, state["bit_generator"])(0)
        generator = np.random.Generator(bits) if kind == "Generator" else np.random.RandomState(bits)
    _set_random_state(generator, state)
    return generator


def _set_random_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)
