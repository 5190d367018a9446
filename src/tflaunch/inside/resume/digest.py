"""A checksum of anything that training may depend on: data, datasets, graphs, and code with the values that it uses.

Names that Keras numbers, line numbers and clock readings are left out, as they differ between runs of the same thing.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import enum
import functools
import gc
import hashlib
import inspect
import io
import os
import random
import re
import stat
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tflaunch.inside.compat import checkpoints as compat
from tflaunch.inside.resume import clocks, code, graphs
from tflaunch.protocol.messages import debug

CHUNK_BYTES = 1 << 24
SAMPLED_FILES = 32
SAMPLED_BYTES = 1 << 16
DEEPEST_LIBRARY_OBJECT = 6
SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
BY_REPR = (enum.Enum, range, slice, np.dtype, tf.DType, tf.TensorShape, tf.TypeSpec)
UNCOMPARED_KEYS = ("name", "shared_object_id", "jit_compile")
# The name of a file or of a run, which may have the time or a job's number in it.
PLACE = re.compile(r"/|\d{4}")
PLACE_ATTRIBUTE = re.compile(r"dir(ectory)?(_|$)|path|file|folder|^_?verbose$")


class Digest:
    """Two checksums: `fixed`, and `drawn` for what a random generator or earlier use may have made different.

    With `settings_only`, paths and whatever the code itself changes are left out, as suits a callback.
    """

    def __init__(self, *values: object, settings_only: bool = False) -> None:
        self._sums = (hashlib.sha256(), hashlib.sha256())
        self._settings_only = settings_only
        self._drawn = False
        self._selected = False
        self._library_depth = 0
        self._seen: list[dict[int, tuple[int, object]]] = [{}, {}]
        self._records: collections.deque[tuple[Mapping[str, object], bool, bool]] = collections.deque()
        self.usages: list[code.Usage] = []
        # The global and enclosing variables that the script's code changes, with their values.
        self.changed_outside: dict[str, object] = {}
        # False if some part cannot be looked into.
        self.is_complete = True
        self.runs_python = False
        self.reads_generator = False
        self.has_shuffle = False
        self.has_state = False
        try:
            for value in values:
                self.add(value)
            while self._records:
                self._add_record(*self._records.popleft())
        except Exception as error:  # The script's objects may raise anything when they are looked at.
            debug(f"cannot look into a {type(value).__name__}: {error!r}")
            self.is_complete = False
        self._seen.clear()
        self.fixed, self.drawn = (each.hexdigest()[:32] for each in self._sums)

    def write(self, *parts: object) -> None:
        self._sums[self._drawn].update(repr(parts).encode())

    def add_drawn(self, value: object, drawn: bool = True) -> None:
        before, self._drawn = self._drawn, self._drawn or drawn
        self.add(value)
        self._drawn = before

    def add(self, value: Any) -> None:
        if isinstance(value, (*SCALARS, os.PathLike)):
            self._add_scalar(value)
        elif isinstance(value, BY_REPR):
            self.write(value)
        elif isinstance(value, tuple):  # Whether equal tuples are one object is up to the compiler.
            self._add_items(value)
        elif id(value) in (seen := self._seen[self._drawn]):
            self.write("again", seen[id(value)][0])
        else:
            seen[id(value)] = len(seen), value  # It is kept, so that no other value takes its id.
            self._add_once(value)

    def _add_scalar(self, value: Any) -> None:
        if isinstance(value, (str, os.PathLike)):
            if not self._settings_only:
                self.write(os.fspath(value))
                self.add_drawn(sample_of(value))  # It may be a log or a cache.
            elif isinstance(value, str) and not PLACE.search(value):
                self.write(value)
        elif not clocks.is_reading(value):
            self.write(value.item() if isinstance(value, np.generic) else value)

    def _add_once(self, value: Any) -> None:
        if isinstance(value, Mapping):
            self._add_mapping(value)
        elif isinstance(value, (list, collections.deque, set, frozenset)):
            self._add_items(sorted(value, key=repr) if isinstance(value, (set, frozenset)) else value)
        elif isinstance(value, (tf.SparseTensor, tf.RaggedTensor)):
            self._add_items(tf.nest.flatten(value, expand_composites=True))
        elif isinstance(value, GENERATORS):
            self.add_drawn(None if self._settings_only else random_state_of(value))
        elif isinstance(value, (type, types.ModuleType, types.FunctionType, types.MethodType, functools.partial)):
            self._add_code(value)
        elif isinstance(value, types.GeneratorType):
            self._add_generator(value)
        elif isinstance(value, tf.types.experimental.ConcreteFunction):
            graphs.add_graph(self, value.graph, with_variables=True)
        elif _is_array(value):
            self._add_array(value)
        elif isinstance(value, tf.data.Dataset) or type(value).__module__.startswith(_TF_DATA):
            self._add_dataset(value)
        else:
            self._add_object(value)

    def _add_items(self, items: Iterable[object]) -> None:
        items = list(items)
        self.write(len(items))
        if len(items) > SAMPLED_FILES and all(isinstance(item, (str, os.PathLike)) for item in items):
            self._add_array(np.array([os.fspath(item) for item in items], object))  # type: ignore[call-overload]
        else:
            for item in items:
                self.add(item)

    def _add_mapping(self, mapping: Mapping[Any, object]) -> None:
        if self.usages and all(isinstance(key, str) for key in mapping):
            self._records.append((mapping, self._drawn, mapping is os.environ))
        else:
            self._add_items(mapping.items())

    def _add_record(self, record: Mapping[str, object], drawn: bool, only_mentioned: bool) -> None:
        """Of the script's options, only those that the code names count: `args.epochs` may change."""
        mentioned = frozenset().union(*(usage.mentioned for usage in self.usages)) & record.keys()
        for name, value in record.items():
            if name in mentioned or not (only_mentioned or (mentioned and isinstance(value, SCALARS))):
                self.add_drawn((name, value), drawn)

    def _add_array(self, array: Any) -> None:
        if getattr(array, "dtype", None) in (tf.resource, tf.variant) if tf.is_tensor(array) else False:
            self.is_complete = False
            return
        if hasattr(array, "assign") and hasattr(array, "trainable"):
            self.has_state = True
            self.add_drawn(np.asarray(array.numpy()), is_drawn(array))
            return
        self.write(tuple(array.shape), [str(name) for name in getattr(array, "columns", ())])
        rows = getattr(array, "iloc", array)
        count = array.shape[0] if len(array.shape) else 0
        step = max(1, CHUNK_BYTES // (8 * max(1, int(np.prod(tuple(array.shape)[1:])))))
        for chunk in (
            (np.asarray(rows[at : at + step]) for at in range(0, count, step)) if count else [np.asarray(array)]
        ):
            self.write(chunk.dtype.name)
            if chunk.dtype.kind not in "OSUT":
                self._sums[self._drawn].update(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
            elif all(isinstance(item, SCALARS) for item in chunk.flat):
                items = chunk.reshape(-1).tolist()
                self.write(items, [sample_of(item) for item in items[:: len(items) // SAMPLED_FILES + 1]])
            else:
                self._add_items(chunk.flat)

    def _add_dataset(self, dataset: object) -> None:
        if (parts := compat.parts_of(dataset)) is None:
            self.is_complete &= not hasattr(dataset, "__iter__")
            return
        if not compat.passes_through(dataset):
            self.write(compat.kind_of(dataset))
        before, self._selected = self._selected, self._selected or compat.selects_rows(dataset)
        for name, part in parts.items():
            self.has_shuffle |= name in compat.SEED_ATTRIBUTES
            self.reads_generator |= name == "generator"
            self.add_drawn(part, name in compat.SEED_ATTRIBUTES and not self._selected)
        self._selected = before

    def _add_code(self, thing: Any) -> None:
        if isinstance(thing, functools.partial):
            self._add_items([thing.func, thing.args, *thing.keywords.items()])
        elif isinstance(thing, types.MethodType):
            self._add_items([thing.__func__, thing.__self__])
        elif isinstance(thing, types.ModuleType):
            if code.is_users_file(getattr(thing, "__file__", None)):
                self._records.append((dict(vars(thing)), self._drawn, True))
        elif isinstance(thing, type):
            self.write(thing.__name__)
            for kind in filter(code.is_users, thing.__mro__):
                self._add_items(code.methods_of(kind))
                self._add_named(
                    {name: value for name, value in vars(kind).items() if name[0] != "_"}, _changed_by(kind)
                )
        else:
            cells = {}
            for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or ()):
                with contextlib.suppress(ValueError):  # It has no value yet.
                    cells[name] = cell.cell_contents
            self._add_body(thing.__code__, thing.__globals__, cells)
            self._add_items([thing.__defaults__, *(thing.__kwdefaults__ or {}).items()])

    def _add_generator(self, generator: Any) -> None:
        self.runs_python = True
        if frame := generator.gi_frame:
            self._add_body(frame.f_code, frame.f_globals, {})
            given = (*frame.f_code.co_varnames[: frame.f_code.co_argcount + frame.f_code.co_kwonlyargcount],)
            own = set(frame.f_code.co_varnames) - set(given) if generator.gi_frame.f_lasti > 4 else set()
            self._add_named(frame.f_locals, own | code.usage_of(frame.f_code).changed)

    def _add_body(self, body: types.CodeType, module: dict[str, object], cells: dict[str, object]) -> None:
        if not code.is_users_file(body.co_filename):
            self.write(body.co_name)
            self._add_named(cells, frozenset())
            return
        self.usages.append(usage := code.usage_of(body))
        for each in code.with_nested(body):
            constants = [value for value in each.co_consts if not isinstance(value, types.CodeType)]
            self.write(
                each.co_code, each.co_names, [sorted(map(repr, c)) if type(c) is frozenset else c for c in constants]
            )
        outside = {**{name: module[name] for name in usage.globals if name in module}, **cells}
        changed = {name: outside[name] for name in usage.changed & outside.keys()}
        self.changed_outside.update(
            (name, value) for name, value in changed.items() if code.is_data(value) and not clocks.is_reading(value)
        )
        self._add_named(outside, usage.changed)

    def _add_named(self, values: Mapping[str, object], changed: frozenset[str] | set[str]) -> None:
        for name, value in values.items():
            is_place = PLACE_ATTRIBUTE.search(name.lower()) and not callable(value)
            if not (self._settings_only and (name in changed or is_place)):
                self.add_drawn((name, value), name in changed)

    def _add_object(self, thing: Any) -> None:
        kind: Any = type(thing)
        own = dict(getattr(thing, "__dict__", {}))
        own.update({name: getattr(thing, name, None) for base in kind.__mro__ for name in _slots(base)})
        if hasattr(thing, "python_function"):
            self.add(thing.python_function)
        elif hasattr(thing, "train_step") and hasattr(thing, "layers"):  # Its weights are compared apart.
            self.write("a model")
        elif isinstance(thing, (argparse.Namespace, types.SimpleNamespace)):
            self._records.append((own, self._drawn, bool(self.usages)))
        elif isinstance(thing, io.IOBase):
            self.add(name if isinstance(name := getattr(thing, "name", None), str) else None)
        elif isinstance(thing, types.BuiltinFunctionType):
            self.write(thing.__name__)
        elif hasattr(thing, "get_config") and not hasattr(thing, "on_epoch_end"):
            self.add(kind)
            self.add(config_of(thing))
            self._add_named({name: value for name, value in own.items() if _is_plain_setting(name, value)}, set())
        elif all(map(code.is_users, kind.__mro__[:-1])) and not _changed_by(kind):
            self.add(kind)
            self._add_mapping(own)
        else:
            self._add_inner_parts(thing, own)

    def _add_inner_parts(self, thing: object, own: dict[str, object]) -> None:
        kind: Any = type(thing)
        self.add(kind)
        is_library = not code.is_users(kind)
        if self._library_depth < DEEPEST_LIBRARY_OBJECT:
            self._library_depth += is_library
            changed = _changed_by(kind)
            if self._settings_only and hasattr(thing, "on_epoch_end"):
                own = {name: value for name, value in own.items() if not name.startswith(_SET_BY_KERAS)}
                # A setting counts even if the callback adjusts it, as Keras flips the sign of min_delta.
                for name in sorted(changed & own.keys() & inspect.signature(kind.__init__).parameters.keys()):
                    own[f"given {name}"] = abs(value) if isinstance(value := own[name], (int, float)) else value
            self._add_named(own, changed)
            if not own and isinstance(thing, Iterator):  # Such as zip or itertools.cycle.
                self._add_items(each for each in gc.get_referents(thing) if not isinstance(each, type))
            self._library_depth -= is_library


_TF_DATA = ("tensorflow.python.data.", "tensorflow.python.distribute.input_lib")
_SET_BY_KERAS = ("params", "model", "_model", "validation_data")


def is_drawn(variable: Any) -> bool:
    """Whether a new model draws this variable at random: a kernel or a seed. A bias that differs has been trained."""
    rank, dtype = len(variable.shape), tf.as_dtype(variable.dtype)
    return bool(rank == 1 if dtype.is_integer else rank > 1 and variable.trainable)


def random_state_of(generator: Any) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False) if isinstance(generator, np.random.RandomState) else generator.getstate()


def set_random_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def config_of(thing: Any, numbers: Mapping[str, int] | None = None) -> object:
    """Its `get_config()` without names. A mention of a layer in `numbers` becomes that number."""

    def clean(value: object) -> object:
        if isinstance(value, dict):
            return [(clean(key), clean(item)) for key, item in value.items() if key not in UNCOMPARED_KEYS]
        if isinstance(value, (list, tuple)):
            return [clean(item) for item in value]
        return (numbers or {}).get(value, value) if isinstance(value, str) else value

    try:
        return clean(thing.get_config())
    except Exception:  # A class of the script's need not have one.
        return None


def _is_plain_setting(name: str, value: object) -> bool:
    is_setting = isinstance(value, (bool, int, float, str, types.FunctionType))
    return is_setting and name[0] != "_" and name not in ("name", "built", "stop_training")


def _is_array(value: object) -> bool:
    has_shape = hasattr(type(value), "shape") and not isinstance(value, (tf.SparseTensor, tf.RaggedTensor))
    return has_shape and (hasattr(type(value), "__array__") or isinstance(value, tf.Variable))


def _slots(kind: type) -> list[str]:
    return [
        name
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType) and name[:2] != "__"
    ]


@functools.lru_cache(maxsize=256)
def _changed_by(kind: type) -> frozenset[str]:
    """The attributes that are this class's state, and not its settings."""
    methods = (method for base in kind.__mro__ for method in code.methods_of(base))
    later = (method for method in methods if method.__name__ not in ("__init__", "__post_init__"))
    return frozenset().union(*(code.usage_of(method.__code__).changed for method in later))


def sample_of(path: Any) -> bytes | None:
    """The size and both ends of the file that this may name."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(path, (str, bytes, os.PathLike)) and stat.S_ISREG((status := os.stat(path)).st_mode):
            with open(path, "rb") as file:
                start = file.read(SAMPLED_BYTES)
                file.seek(max(0, status.st_size - SAMPLED_BYTES))
                return hashlib.sha256(b"%d" % status.st_size + start + file.read(SAMPLED_BYTES)).digest()
    return None
