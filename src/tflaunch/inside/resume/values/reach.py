"""The script's values that a loop or a callback can get at: in variables, closures, and the objects that these hold."""

from __future__ import annotations

import argparse
import collections
import contextlib
import ctypes
import functools
import io
import itertools
import os
import pickle
import sys
import types
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tflaunch.inside.compat import checkpoints as compat
from tflaunch.inside.compat.checkpoints import KERAS_SETTINGS, SET_BY_KERAS
from tflaunch.inside.ownership import is_projects, is_projects_file
from tflaunch.inside.resume.values.digest import (
    BY_REPR,
    GENERATORS,
    SCALARS,
    Digest,
    is_array,
    is_variable,
    random_state_of,
)

MISSING = object()
# A longer container is data, which is compared as a whole.
MOST_ITEMS = 256
# Past this, no further code is followed. A large library that is checked out beside the project counts as its code.
MOST_THINGS = 5000
CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_CODE = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType)


class Place(NamedTuple):
    # The way to its holder, which is the same in a rerun.
    path: str
    name: Any


class Holder:
    """A dict, a closure's cell, a frame, or an object with attributes. `label` is its name in the script, by
    which checkpoints know it too.
    """

    def __init__(self, thing: Any, label: str = "", names: list[Any] | None = None) -> None:
        self.thing = thing
        self.label = label
        # The names that count. None means all, also those that come later.
        self.names = names
        self.is_keras = is_keras(thing)
        self.is_from_library = type(thing).__module__ not in ("builtins", "types", "argparse", "collections") and (
            not is_projects(type(thing))
        )

    def items(self) -> dict[Any, Any]:
        held = self._all()
        names = [name for name in list(held) if str(name)[:2] != "__"] if self.names is None else self.names
        found = {name: held[name] for name in names if name in held}
        if self.is_keras:  # The rest is what Keras builds and traces.
            return {name: each for name, each in found.items() if name in KERAS_SETTINGS or isinstance(each, SCALARS)}
        return found

    def label_of(self, name: object) -> str:
        if isinstance(self.thing, (dict, types.CellType, types.FrameType)):
            return self.label or str(name)
        return f"{self.label}.{str(name).lstrip('_') if self.is_keras else name}"

    def set(self, name: Any, value: object) -> None:
        if isinstance(self.thing, (dict, types.FrameType)):
            held = self._all()
            held.pop(name) if value is MISSING else held.__setitem__(name, value)
            if isinstance(self.thing, types.FrameType) and sys.version_info < (3, 13):  # f_locals is only a copy.
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.thing), ctypes.c_int(1))
        elif isinstance(self.thing, types.CellType):
            self.thing.cell_contents = value
        else:
            delattr(self.thing, name) if value is MISSING else setattr(self.thing, name, value)

    def _all(self) -> Any:
        if isinstance(self.thing, types.CellType):
            return {} if self.thing == types.CellType() else {self.label: self.thing.cell_contents}
        if isinstance(self.thing, (dict, types.FrameType)):
            return getattr(self.thing, "f_locals", self.thing)
        attributes = attributes_of(self.thing)
        is_callback = hasattr(type(self.thing), "on_train_begin")
        return {name: each for name, each in attributes.items() if not (is_callback and name in SET_BY_KERAS)}


class Reach:
    """Of a module and of a Keras object, only the names that the project's code mentions count.

    `into_models` goes on through the code of a model's layers and losses.
    """

    def __init__(self, roots: Mapping[str, Holder], into_models: bool = False) -> None:
        self.holders: dict[str, Holder] = {}
        # By their paths: variables, and whatever has some.
        self.owners: dict[str, Any] = {}
        self.paths: dict[int, str] = {}
        self.things: dict[str, object] = {}
        # Each `tf.function` and model.
        self.traced: list[Any] = []
        self.names: set[str] = set()
        self._into_models = into_models
        self._held: dict[int, Holder] = {}
        self._queue: collections.deque[tuple[str, str, Any, bool]] = collections.deque()
        self._modules: dict[int, str] = {}
        for path, root in roots.items():
            self._hold(path, root)
            if isinstance(frame := root.thing, types.FrameType):
                self._modules.update({id(frame.f_globals): path} if frame.f_locals is frame.f_globals else {})
                self._visit_code(frame.f_code, frame.f_globals)
        while self._queue:
            while self._queue:
                with contextlib.suppress(Exception):  # The script's objects may raise anything when looked at.
                    self._visit(*self._queue.popleft())
            names = sorted(self.names)
            of_keras = [name for name in names if name not in SET_BY_KERAS]
            for path, holder in list(self.holders.items()):
                if holder.is_keras or (isinstance(holder.thing, dict) and id(holder.thing) in self.paths):
                    self._watch(path, of_keras if holder.is_keras else names)
        self._held = {id(holder.thing): holder for holder in self.holders.values()}

    def values(self, places: Iterable[Place] | None = None) -> dict[Place, Any]:
        if places is not None:
            items = functools.lru_cache(maxsize=None)(lambda path: self.holders[path].items())
            return {place: items(place.path).get(place.name, MISSING) for place in places}
        return {
            Place(path, name): each for path, holder in self.holders.items() for name, each in holder.items().items()
        }

    def label_of(self, place: Place) -> str:
        return self.holders[place.path].label_of(place.name)

    def holds(self, value: object) -> bool:
        """Whether what is in it has places of its own."""
        return id(value) in self._held

    def has(self, thing: object, name: object) -> bool:
        holder = self._held.get(id(thing))
        return holder is not None and (holder.names is None or name in holder.names)

    def state_of(self, value: object) -> object:
        """Equal while the value is unchanged."""
        if isinstance(value, (*SCALARS, itertools.count)):
            return type(value).__name__, value if isinstance(value, (str, bytes)) else repr(value)
        if self.holds(value) or (checksum := checksum_of(value, self)) is None:
            return id(value), len(value) if isinstance(value, CONTAINERS) and not self.holds(value) else 0
        return checksum

    def _hold(self, path: str, holder: Holder) -> None:
        self.holders[path] = holder
        for name, value in holder.items().items():
            self._queue.append((f"{path}/{name}", holder.label_of(name), value, holder.is_from_library))

    def _watch(self, path: str, names: Iterable[str]) -> None:
        if (holder := self.holders[path]).names is not None:
            known = set(holder.names)
            new = [name for name in dict.fromkeys(names) if name not in known and name[:2] != "__"]
            holder.names += new
            if isinstance(holder.thing, dict):
                self._queue.extend(
                    (f"{path}/{name}", name, holder.thing[name], False) for name in new if name in holder.thing
                )

    def _module(self, variables: dict[str, Any]) -> str:
        if id(variables) not in self._modules:
            self._modules[id(variables)] = path = f"module {variables.get('__name__')}"
            self.holders[path] = Holder(variables, names=[])
        return self._modules[id(variables)]

    def _visit(self, path: str, label: str, value: Any, in_library: bool) -> None:
        kind = type(value)
        if issubclass(kind, (*SCALARS, *BY_REPR, os.PathLike)) or id(value) in self.paths:
            return
        if issubclass(kind, (type, types.FunctionType, types.ModuleType)) and len(self.paths) > MOST_THINGS:
            return
        self.paths[id(value)], self.things[path] = path, value
        if _has_variables(value):
            self.owners[path] = value
        if issubclass(kind, CONTAINERS):
            self._visit_container(path, label, value, in_library)
        elif kind is types.FunctionType:
            self._visit_function(path, value)
        elif issubclass(kind, types.ModuleType):
            if is_projects_file(vars(value).get("__file__")):
                self.paths[id(vars(value))] = self._module(vars(value))
        elif issubclass(kind, type):
            if is_projects(value):
                self._hold(path, Holder(value, value.__name__, [name for name in vars(value) if name[:2] != "__"]))
                self._follow(path, label, [*methods_of(value), *value.__bases__])
        elif not (is_array(value) or issubclass(kind, GENERATORS)):
            self._follow(path, label, self._parts_of(value))
            if is_keras(value):
                self.holders[path] = Holder(value, kind.__name__, list(KERAS_SETTINGS))
            elif is_projects(kind) or _is_record(value) or (not in_library and _is_plain_object(value, self)):
                self._hold(path, Holder(value, kind.__name__))

    def _follow(self, path: str, label: str, parts: Iterable[object]) -> None:
        self._queue.extend((f"{path}/{at}", label, part, False) for at, part in enumerate(parts))

    def _visit_container(self, path: str, label: str, container: Any, in_library: bool) -> None:
        if len(container) > MOST_ITEMS or isinstance(container, (set, frozenset)):
            return
        if isinstance(container, dict) and all(type(key) is str for key in container) and not in_library:
            self._hold(path, Holder(container, label))
        else:
            items = container.values() if isinstance(container, dict) else container
            self._queue.extend((f"{path}/{at}", label, item, in_library) for at, item in enumerate(items))

    def _visit_function(self, path: str, function: types.FunctionType) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        if not is_projects_file(function.__code__.co_filename):  # It may be a wrapper around the project's.
            inner = [cell.cell_contents for cell in cells.values() if cell != types.CellType()]
            self._follow(path, function.__name__, filter(callable, [vars(function).get("__wrapped__"), *inner]))
            return
        self._visit_code(function.__code__, function.__globals__)
        self._hold(f"{path}/.", Holder({"defaults": function.__defaults__}, function.__name__))
        self._follow(path, function.__name__, [function.__kwdefaults__, vars(function)])
        for name, cell in cells.items():
            if id(cell) not in self.paths:
                self.paths[id(cell)] = f"{path}/{name}"
                self._hold(f"{path}/{name}", Holder(cell, name))

    def _visit_code(self, body: types.CodeType, variables: dict[str, Any]) -> None:
        names = names_in(body)
        self.names.update(names)
        self._watch(self._module(variables), names)

    def _parts_of(self, thing: Any) -> Iterator[object]:
        kind = type(thing)
        if is_keras(thing):
            self.traced += [thing] if hasattr(kind, "train_step") else []
            yield from compat.layers_of(thing)
            yield from (each for each in vars(thing).values() if is_keras(each) or is_variable(each))
            if not self._into_models:
                return
            parts = [*vars(thing).values(), *tf.nest.flatten(compat.given_to_compile(thing))]
            yield from (each for each in parts if isinstance(each, types.FunctionType) or is_projects(type(each)))
            yield from (each for each in parts if hasattr(type(each), "python_function") or is_keras(each))
        yield kind
        if kind is types.MethodType or kind is types.BuiltinMethodType:
            yield from (getattr(thing, "__func__", None), thing.__self__)
        elif kind is functools.partial:
            yield from (thing.func, thing.args, thing.keywords)
        elif kind is types.GeneratorType and thing.gi_frame:
            if is_projects_file(thing.gi_code.co_filename):
                self._visit_code(thing.gi_code, thing.gi_frame.f_globals)
            yield from (each for each in thing.gi_frame.f_locals.values() if not isinstance(each, Iterator))
        elif hasattr(kind, "python_function"):
            self.traced.append(thing)
            yield thing.python_function
        # Each object has a `tf.function` of its own for such a method.
        for base in filter(is_projects, kind.__mro__):
            yield from (
                getattr(thing, name) for name, each in vars(base).items() if hasattr(type(each), "python_function")
            )


class _Checksum(pickle.Pickler):
    """Nothing is kept or loaded. Pickling is only the quickest way through all of a value."""

    def __init__(self, reach: Reach) -> None:
        self.value = 0
        self._reach = reach
        super().__init__(types.SimpleNamespace(write=self._add), protocol=4)

    def _add(self, data: bytes) -> None:
        self.value = zlib.crc32(data, self.value)

    def reducer_override(self, thing: Any) -> Any:
        kind = type(thing)
        if thing is tuple or thing is object:
            return NotImplemented
        if isinstance(thing, GENERATORS):
            return tuple, ([random_state_of(thing)],)
        if isinstance(thing, np.ndarray) and not isinstance(thing, np.memmap) and not thing.dtype.hasobject:
            return tuple, ([thing.shape, zlib.crc32(np.ascontiguousarray(thing).reshape(-1).view(np.uint8).data)],)
        is_on_disk = isinstance(thing, np.memmap) or kind.__module__.startswith(("h5py", "zarr", "dask", "xarray"))
        if is_array(thing) and not (is_on_disk or is_variable(thing) or isinstance(thing, np.generic)):
            return tuple, ([Digest(thing).fixed],)
        is_frameworks = kind.__module__.startswith(("tensorflow", "keras", "tf_keras", "tflaunch"))
        if isinstance(thing, _CODE) or is_on_disk or self._reach.holds(thing):
            return tuple, ([id(thing)],)
        if is_frameworks and not isinstance(thing, CONTAINERS):
            return tuple, ([id(thing)],)
        # An object's own way of being pickled may leave out the very locks and files that show it to be live.
        ways = (getattr(kind, name, None) for name in ("__getstate__", "__reduce__", "__reduce_ex__"))
        is_value = isinstance(thing, (*CONTAINERS, *BY_REPR, os.PathLike))
        if not is_value and hasattr(thing, "__dict__") and any(isinstance(each, types.FunctionType) for each in ways):
            return object, (), vars(thing)
        return NotImplemented


def checksum_of(value: object, reach: Reach) -> int | None:
    """None for a live value, which has a part of this process in it: a file, a lock, a connection or a generator."""
    pickler = _Checksum(reach)
    try:
        pickler.dump(value)
    except Exception:
        return None
    return pickler.value


def attributes_of(thing: Any) -> dict[str, Any]:
    slots = {name: getattr(thing, name) for name in _slots_of(thing.__class__) if hasattr(thing, name)}
    return {**getattr(thing, "__dict__", {}), **slots}


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> list[str]:
    members = (pair for base in kind.__mro__ for pair in vars(base).items())
    return [name for name, each in members if isinstance(each, types.MemberDescriptorType) and name[:2] != "__"]


def names_in(body: types.CodeType) -> list[str]:
    """The global variables and attributes that it mentions."""
    inner = (each for each in body.co_consts if isinstance(each, types.CodeType))
    return [*body.co_names, *(name for each in inner for name in names_in(each))]


def methods_of(kind: type) -> list[types.FunctionType]:
    members = (getattr(member, "fget", None) or getattr(member, "__func__", member) for member in vars(kind).values())
    return [member for member in members if isinstance(member, types.FunctionType)]


def is_keras(thing: object) -> bool:
    """Such as a layer, a loss or an optimizer."""
    kind: Any = type(thing)
    return _is_keras_kind(kind)


@functools.lru_cache(maxsize=1024)
def _is_keras_kind(kind: type) -> bool:
    bases = (base for base in kind.__mro__ if base.__module__.startswith(("keras.", "tf_keras.")))
    return any(hasattr(base, "get_config") for base in bases)


def _has_variables(thing: object) -> bool:
    is_tensorflows = isinstance(thing, (tf.random.Generator, tf.train.Checkpoint, tf.Module))
    return is_tensorflows or is_variable(thing) or (is_keras(thing) and hasattr(type(thing), "variables"))


def _is_record(thing: object) -> bool:
    """Options, a callback or a Sequence."""
    return isinstance(thing, (types.SimpleNamespace, argparse.Namespace)) or hasattr(type(thing), "on_epoch_end")


def _is_plain_object(thing: object, reach: Reach) -> bool:
    """A library's that is only data, such as a scaler."""
    if type(thing).__module__.startswith(("tensorflow", "tflaunch")) or isinstance(
        thing, (io.IOBase, Iterator, *_CODE)
    ):
        return False
    return hasattr(thing, "__dict__") and checksum_of(thing, reach) is not None
