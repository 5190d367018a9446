"""All that a piece of the script's code can get at, through its variables, functions and objects."""

from __future__ import annotations

import argparse
import collections
import dis
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tflaunch.inside.compat import checkpoints as compat
from tflaunch.inside.resume import code, ownership
from tflaunch.inside.resume.digest import GENERATORS, SCALARS
from tflaunch.inside.resume.places import Holder, Same, fingerprint

# A longer container is data, which is compared as a whole.
MOST_ITEMS = 256
# Keras's `compile` and `trainable` set these.
KERAS_SETTINGS = ("_trainable", "optimizer", "loss")
SET_BY_KERAS = ("stop_training", "stop_evaluating", "stop_predicting", "built")


class Place(NamedTuple):
    # The way to its holder, which is the same in a rerun.
    path: str
    name: Any


class Reach:
    """Of a library's objects, only the attributes that the script's code sets are looked at."""

    def __init__(self, *roots: Holder, usages: Iterable[code.Usage] = ()) -> None:
        self.usages = list(usages)
        self.holders: dict[str, Holder] = {}
        self.functions: list[types.FunctionType] = []
        self.variables: dict[str, Any] = {}
        # Each `tf.function` and model.
        self.traced: list[Any] = []
        self.seen: dict[int, object] = {}
        self._queue: collections.deque[tuple[str, str, Any]] = collections.deque()
        self._modules: dict[int, tuple[str, Holder]] = {}
        self._of_libraries: list[tuple[str, Holder]] = []
        for number, root in enumerate(roots):
            self._hold(str(number), root)
        while self._queue:
            while self._queue:
                self._visit(*self._queue.popleft())
            mentioned = frozenset().union(*(usage.mentioned for usage in self.usages))
            for path, module in list(self._modules.values()):
                if id(module.thing) in self.seen:
                    self._watch(path, module, sorted(mentioned & module.thing.keys()))
        self._watch_library_objects()
        self._whole = {id(holder.thing) for holder in self.holders.values()}

    def values(self) -> dict[Place, Any]:
        return {
            Place(path, name): value for path, holder in self.holders.items() for name, value in holder.items().items()
        }

    def fingerprints(self) -> dict[Place, object]:
        return {
            place: Same(value) if id(value) in self._whole else fingerprint(value)
            for place, value in self.values().items()
        }

    def label_of(self, place: Place) -> str:
        return self.holders[place.path].label_of(place.name)

    def changed_by(self, functions: Iterable[object]) -> set[str]:
        """The names that these functions change, also through those that they call by name."""
        waiting = [getattr(each, "func", each) for each in functions]
        waiting = [each.__call__ if ownership.is_users(type(each)) else each for each in waiting if callable(each)]
        names: set[str] = set()
        called: set[str] = set()
        while waiting:
            if body := getattr(waiting.pop(), "__code__", None):
                usage = code.usage_of(body)
                steps = list(dis.get_instructions(body))
                keys = (key.argval for key, step in zip(steps, steps[1:]) if step.opname == "STORE_SUBSCR")
                names |= {*names_changed_by(usage), *(key for key in keys if isinstance(key, str))}
                waiting += [each for each in self.functions if each.__name__ in usage.mentioned - called]
                called |= usage.mentioned
        return names

    def _hold(self, path: str, holder: Holder) -> None:
        self.holders[path] = holder
        self._queue.extend((f"{path}/{name}", holder.label_of(name), each) for name, each in holder.items().items())

    def _watch(self, path: str, module: Holder, names: Iterable[str]) -> None:
        assert module.names is not None
        new = [name for name in dict.fromkeys(names) if name not in module.names and name[:2] != "__"]
        module.names += new
        self._queue.extend((f"{path}/{name}", name, module.thing.get(name)) for name in new)

    def _globals(self, variables: dict[str, Any]) -> tuple[str, Holder]:
        if id(variables) not in self._modules:
            path, holder = f"module {variables.get('__name__')}", Holder(variables)
            holder.names = []
            self.holders[path] = holder
            self._modules[id(variables)] = path, holder
        return self._modules[id(variables)]

    def _visit(self, path: str, label: str, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, SCALARS) or id(value) in self.seen:
            return
        self.seen[id(value)] = value
        if issubclass(kind, (np.ndarray, tf.Tensor, *GENERATORS)):
            return
        if hasattr(kind, "assign") and hasattr(kind, "trainable"):
            self.variables[path] = value
        elif issubclass(kind, (dict, list, tuple, collections.deque)):
            self._visit_container(path, label, value)
        elif kind is types.FunctionType:
            self._visit_function(path, value)
        elif issubclass(kind, types.ModuleType):
            if ownership.is_users_file(vars(value).get("__file__")):
                self.seen[id(vars(value))] = value
                self._globals(vars(value))
        elif issubclass(kind, type):
            self._visit_class(path, value)
        else:
            self._queue.extend((f"{path}/{at}", label, part) for at, part in enumerate(self._parts_of(value)))
            self._visit_object(path, value)

    def _visit_container(self, path: str, label: str, container: Any) -> None:
        if len(container) > MOST_ITEMS:
            return
        if isinstance(container, dict) and all(type(key) is str for key in container):
            self._hold(path, Holder(container, label))
        else:
            items = container.values() if isinstance(container, dict) else container
            self._queue.extend((f"{path}/{at}", label, item) for at, item in enumerate(items))

    def _visit_function(self, path: str, function: types.FunctionType) -> None:
        is_users = ownership.is_users_file(function.__code__.co_filename)
        if is_users:
            self.functions.append(function)
            self._visit_code(function.__code__, function.__globals__)
            self._queue.append((f"{path}/defaults", function.__name__, function.__defaults__))
        elif "__wrapped__" in vars(function):
            self._queue.append((path, function.__name__, vars(function)["__wrapped__"]))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()) if is_users else ():
            if id(cell) not in self.seen:
                self.seen[id(cell)] = cell
                self._hold(f"{path}/{name}", Holder(cell, name))

    def _visit_code(self, body: types.CodeType, variables: dict[str, Any]) -> None:
        self.usages.append(usage := code.usage_of(body))
        self._watch(*self._globals(variables), [*usage.globals, *sorted(usage.changed & variables.keys())])

    def _visit_class(self, path: str, kind: type) -> None:
        if ownership.is_users(kind):
            holder = Holder(kind, kind.__name__)
            holder.names = [name for name in vars(kind) if name[:2] != "__" and not name.startswith("_abc_")]
            self._hold(path, holder)
            parts = [*code.methods_of(kind), *kind.__bases__]
            self._queue.extend((f"{path}/{at}", kind.__name__, part) for at, part in enumerate(parts))

    def _parts_of(self, thing: Any) -> Iterator[object]:
        kind = type(thing)
        yield kind
        if kind is types.MethodType:
            yield from (thing.__func__, thing.__self__)
        elif kind is types.BuiltinMethodType and isinstance(thing.__self__, (list, dict)):
            yield thing.__self__
        elif kind is functools.partial:
            yield from (thing.func, thing.args, thing.keywords)
        elif kind is types.GeneratorType and thing.gi_frame and ownership.is_users_file(thing.gi_code.co_filename):
            self._visit_code(thing.gi_code, thing.gi_frame.f_globals)
            yield from thing.gi_frame.f_locals.values()
        elif hasattr(kind, "python_function"):
            self.traced.append(thing)
            yield thing.python_function
        elif _is_keras(thing):
            self.traced += [thing] if hasattr(kind, "train_step") else []
            yield from compat.layers_of(thing)
            yield from (each for each in getattr(thing, "__dict__", {}).values() if _may_hold_state(each))
        elif hasattr(kind, "on_epoch_end") and not ownership.is_users(kind):
            yield from vars(thing).values()
        # Each object has a `tf.function` of its own for such a method.
        for base in filter(ownership.is_users, kind.__mro__):
            yield from (
                getattr(thing, name) for name, each in vars(base).items() if hasattr(type(each), "python_function")
            )

    def _visit_object(self, path: str, thing: object) -> None:
        kind = type(thing)
        holder = Holder(thing, kind.__name__, is_traced=_is_keras(thing))
        is_record = issubclass(kind, (types.SimpleNamespace, argparse.Namespace))
        if (ownership.is_users(kind) or is_record) and not holder.is_traced:
            self._hold(path, holder)
        else:
            self._of_libraries.append((path, holder))

    def _watch_library_objects(self) -> None:
        stores = {pair for usage in self.usages for pair in usage.stores}
        by_others = {name for owner, name in stores if owner != "self"}
        by_others |= {f"_{name}" for name in by_others}
        by_itself = {name for owner, name in stores if owner == "self"}
        for path, holder in self._of_libraries:
            held = holder.items()
            names = {*by_others, *(KERAS_SETTINGS if holder.is_traced else ())} & held.keys()
            if ownership.is_users(type(holder.thing)):
                names |= {name for name in by_itself if isinstance(held.get(name), (int, float))}
            holder.names = sorted(names.difference(SET_BY_KERAS))
            if holder.names:
                self.holders[path] = holder


def names_changed_by(usage: code.Usage) -> set[str]:
    return {
        *usage.changed,
        *(name for _, name in usage.stores | usage.mutated),
        *(usage.mentioned if "setattr" in usage.mentioned else ()),
    }


def _is_keras(thing: object) -> bool:
    """Such as a layer, a loss or an optimizer."""
    kinds = (kind for kind in type(thing).__mro__ if kind.__module__.startswith(("keras.", "tf_keras.")))
    return any(hasattr(kind, "get_config") for kind in kinds)


def _may_hold_state(part: object) -> bool:
    kind = type(part)
    return hasattr(kind, "assign") or hasattr(kind, "python_function") or _is_keras(part) or ownership.is_users(kind)
