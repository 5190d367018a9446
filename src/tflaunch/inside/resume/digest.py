"""A checksum of anything that training may depend on: data, datasets, graphs, and code with the values that it uses.

Names that Keras numbers, line numbers and start times are left out, as they differ between runs of the same thing.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import copyreg
import datetime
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
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tflaunch.inside.compat import checkpoints as compat
from tflaunch.inside.resume import clocks, code, graphs, ownership
from tflaunch.protocol.messages import debug

CHUNK_BYTES = 1 << 24
SAMPLED_FILES = 32
SAMPLED_BYTES = 1 << 16
DEEPEST_LIBRARY_OBJECT = 6
SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
BY_REPR = (enum.Enum, range, slice, datetime.timedelta, np.dtype, tf.DType, tf.TensorShape, tf.TypeSpec)
UNCOMPARED_KEYS = ("name", "shared_object_id", "jit_compile")
# The name of a file or of a run, which may have the time or a job's number in it.
PLACE = re.compile(r"^/|\d{4}")
PLACE_ATTRIBUTE = re.compile(r"(dir|directory|path|folder|(^|_|log)file(name)?)s?$")
LENGTH_OPTION = re.compile(r"epoch|step")
IN_MEMORY_SOURCES = ("TensorDataset", "TensorSliceDataset", "SparseTensorSliceDataset", "RangeDataset", "RandomDataset")


class _Place(NamedTuple):
    """How the digest has come to a value."""

    is_drawn: bool = False
    # The variable or attribute that holds it, and the keys below that.
    names: tuple[str, ...] = ()
    library_depth: int = 0
    # Whether it is inside a library's object other than a callback, such as a search's record of its trials.
    is_foreign: bool = False
    # Whether a library's object or function holds it, and not the script's.
    is_internal: bool = False


class _Record(NamedTuple):
    """Values by name, such as the script's options. They are added once it is known which the code names."""

    values: dict[str, object]
    place: _Place
    # All the names by which the code reaches it.
    holders: set[str]
    only_mentioned: bool


class Digest:
    """Checksums: `fixed`, and `drawn` for what chance or earlier use may have made different, or what may not matter.

    `own` is `fixed` without the insides of libraries' objects. With `settings_only`, as suits a callback, paths are
    drawn too. `length` is the number of epochs or steps to run, which may grow.
    """

    def __init__(self, *values: object, settings_only: bool = False, length: int | None = None) -> None:
        self._sums = (hashlib.sha256(), hashlib.sha256(), hashlib.sha256())
        self._settings_only = settings_only
        self._length = length
        self._place = _Place()
        self._selected = False
        self._seen: list[dict[int, tuple[int, object]]] = [{}, {}]
        self._holders: dict[int, set[str]] = collections.defaultdict(set)
        self._records: collections.deque[_Record] = collections.deque()
        self.usages: list[code.Usage] = []
        # The global and enclosing variables that the script's code changes, with their values.
        self.changed_outside: dict[str, object] = {}
        # False if some part cannot be looked into.
        self.is_complete = True
        self.runs_python = False
        self.reads_generator = False
        self.has_shuffle = False
        self.has_state = False
        self.has_sampled_files = False
        # Whether the dataset's stages so far yield text, such as files' names, that they have read or put together.
        self.has_unseen_text = False
        try:
            for value in values:
                self.add(value)
            self._add_records()
        except Exception as error:  # The script's objects may raise anything when they are looked at.
            debug(f"cannot look into a {type(value).__name__}: {error!r}")
            self.is_complete = False
        self._seen.clear()
        self._holders.clear()
        self.fixed, self.drawn, self.own = (each.hexdigest()[:32] for each in self._sums)

    def write(self, *parts: object) -> None:
        self._update(repr(parts).encode())

    def _update(self, data: bytes | memoryview, is_own: bool = True) -> None:
        self._sums[self._place.is_drawn].update(data)
        if is_own and self._settings_only and not (self._place.is_drawn or self._place.is_foreign):
            self._sums[2].update(data)

    def add_drawn(self, value: object, drawn: bool = True) -> None:
        self._add_at(self._place._replace(is_drawn=self._place.is_drawn or drawn), value)

    def _add_at(self, place: _Place, value: object) -> None:
        before, self._place = self._place, place
        self.add(value)
        self._place = before

    def add(self, value: Any) -> None:
        if isinstance(value, (*SCALARS, os.PathLike, datetime.date)):
            self._add_scalar(value)
        elif isinstance(value, BY_REPR):
            self.write(value)
        elif isinstance(value, tuple):  # Whether equal tuples are one object is up to the compiler.
            self._add_items(value)
        else:
            self._holders[id(value)].update(self._place.names)
            if id(value) in (seen := self._seen[self._place.is_drawn]):
                self._update(repr(("again", seen[id(value)][0])).encode(), is_own=False)
            else:
                seen[id(value)] = len(seen), value  # It is kept, so that no other value takes its id.
                self._add_once(value)

    def _add_scalar(self, value: Any) -> None:
        if isinstance(value, (str, os.PathLike)):
            text = str(os.fspath(value))
            if self._settings_only and PLACE.search(text) and not self._place.is_drawn:
                self.add_drawn(text)
            else:
                self.write(text)
                if not (self._settings_only and self._place.is_internal):  # Keras's callbacks write their files.
                    self.add_drawn(self._sample(text))  # It may be a log or a cache.
        elif self._is_time(value) and not self._place.is_drawn:
            self.add_drawn(value)
        elif not clocks.is_of_this_process(value):
            self.write(value.item() if isinstance(value, np.generic) else value)

    def _is_time(self, value: object) -> bool:
        """Whether a clock may have given this."""
        if isinstance(value, datetime.date):
            return abs(value.toordinal() - datetime.date.today().toordinal()) * 86400 < clocks.MONTH_S
        if clocks.may_be_monotonic(value):
            return any(not usage.mentioned.isdisjoint(clocks.MONOTONIC_CLOCKS) for usage in self.usages)
        return clocks.is_recent(value)

    def _sample(self, path: object) -> bytes | None:
        self.has_sampled_files |= (sample := sample_of(path)) is not None
        return sample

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
            self._keep_record(mapping, mapping, only_mentioned=mapping is os.environ)
        else:
            self._add_items(mapping.items())

    def _keep_record(self, owner: object, values: Mapping[str, object], only_mentioned: bool) -> None:
        holders = set() if owner is os.environ else self._holders[id(owner)]
        self._records.append(_Record(dict(values), self._place, holders, only_mentioned))

    def _add_records(self) -> None:
        """Of the script's options, those that the code names count: `args.epochs` may change."""
        done: list[_Record] = []
        while self._records:
            count = len(self.usages)
            while self._records:
                done.append(record := self._records.popleft())
                names = self._in_usages("mentioned") & record.values.keys()
                if not record.only_mentioned:
                    names |= {key for key, each in record.values.items() if not (names and isinstance(each, SCALARS))}
                self._add_options(record, names)
            if len(self.usages) > count:  # The code that these have led to may name more of them.
                self._records.extend(record._replace(only_mentioned=True) for record in done)
                done = []
        used_whole, parameters = self._in_usages("used_whole"), self._in_usages("parameters")
        for record in (each for each in done if each.holders & used_whole):
            # As in `decay(**options)` or `options[name]`. Which of the others that reads cannot be known.
            self._add_options(record, parameters)
            self._add_options(record, {key for key, each in record.values.items() if self._is_option(key, each)}, True)
        if self._records:
            self._add_records()

    def _in_usages(self, field: str) -> set[str]:
        return set().union(*(getattr(usage, field) for usage in self.usages))

    def _add_options(self, record: _Record, names: set[str], drawn: bool = False) -> None:
        for name in [name for name in record.values if name in names]:
            place = record.place._replace(is_drawn=record.place.is_drawn or drawn, names=(*record.holders, name))
            self._add_at(place, (name, record.values.pop(name)))

    def _is_option(self, name: str, value: object) -> bool:
        is_length = type(value) is int and value == self._length and LENGTH_OPTION.search(name.lower())
        return _is_data(value) and not (is_length or name.startswith("__"))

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
                self._update(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
            elif all(isinstance(item, SCALARS) for item in chunk.flat):
                items = chunk.reshape(-1).tolist()
                self.write(items, [self._sample(item) for item in items[:: len(items) // SAMPLED_FILES + 1]])
            else:
                self._add_items(chunk.flat)

    def _add_dataset(self, dataset: object) -> None:
        if (parts := compat.parts_of(dataset)) is None:
            self.is_complete &= not hasattr(dataset, "__iter__")
            return
        if not compat.passes_through(dataset):
            self.write(compat.kind_of(dataset))
        before, self._selected = self._selected, self._selected or compat.selects_rows(dataset)
        is_stage, beside = isinstance(dataset, tf.data.Dataset), (self.has_sampled_files, self.has_unseen_text)
        is_source = is_stage and not any(isinstance(each, tf.data.Dataset) for each in _flattened(parts))
        reads_files = is_source and compat.kind_of(dataset) not in IN_MEMORY_SOURCES
        self.has_sampled_files &= not reads_files
        self.has_unseen_text &= not is_stage
        for name, part in parts.items():
            self.has_shuffle |= name in compat.SEED_ATTRIBUTES
            self.reads_generator |= name == "generator"
            self.add_drawn(part, name in compat.SEED_ATTRIBUTES and not self._selected)
            if reads_files and isinstance(part, (str, os.PathLike)) and os.path.isdir(part):
                self.add_drawn(
                    [os.path.join(at, each) for at, _, files in sorted(os.walk(str(part))) for each in sorted(files)]
                )
        self.is_complete &= self.has_sampled_files or not reads_files
        self.has_sampled_files |= beside[0]
        self.has_unseen_text |= beside[1] or reads_files
        self._selected = before

    def _add_code(self, thing: Any) -> None:
        if isinstance(thing, functools.partial):
            self._add_items([thing.func, thing.args, *thing.keywords.items()])
        elif isinstance(thing, types.MethodType):
            self._add_items([thing.__func__, thing.__self__])
        elif isinstance(thing, types.ModuleType):
            if ownership.is_users_file(getattr(thing, "__file__", None)):
                self._keep_record(thing, vars(thing), only_mentioned=True)
        elif isinstance(thing, type):
            self.write(thing.__name__)
            for kind in filter(ownership.is_users, thing.__mro__):
                self._add_items(code.methods_of(kind))
                members = {name: value for name, value in vars(kind).items() if _is_class_setting(name, value)}
                self._add_named(members, _changed_by(kind))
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
            given = code.parameters_of(frame.f_code)
            own = set(frame.f_code.co_varnames) - set(given) if generator.gi_frame.f_lasti > 4 else set()
            self._add_named(frame.f_locals, own | code.usage_of(frame.f_code).changed)

    def _add_body(self, body: types.CodeType, module: dict[str, object], cells: dict[str, object]) -> None:
        if not ownership.is_users_file(body.co_filename):
            self.write(body.co_name)
            self._add_named(cells, frozenset(), is_internal=True)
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

    def _add_named(
        self, values: Mapping[str, object], changed: frozenset[str] | set[str], is_internal: bool = False
    ) -> None:
        for name, value in values.items():
            is_place = self._settings_only and isinstance(value, _PLACES) and PLACE_ATTRIBUTE.search(name.lower())
            is_foreign_state = self._place.is_foreign and name in changed and not isinstance(value, SCALARS)
            if not (self._settings_only and (is_foreign_state or name.lstrip("_") == "verbose")):
                is_drawn = bool(self._place.is_drawn or name in changed or is_place)
                self._add_at(
                    self._place._replace(is_drawn=is_drawn, names=(name,), is_internal=is_internal), (name, value)
                )

    def _add_object(self, thing: Any) -> None:
        kind: Any = type(thing)
        own = dict(getattr(thing, "__dict__", {}))
        own.update({name: getattr(thing, name, None) for base in kind.__mro__ for name in _slots(base)})
        if hasattr(thing, "python_function"):
            self.add(thing.python_function)
        elif hasattr(thing, "train_step") and hasattr(thing, "layers"):  # Its weights are compared apart.
            self.write("a model")
        elif isinstance(thing, (argparse.Namespace, types.SimpleNamespace)):
            self._keep_record(thing, own, only_mentioned=bool(self.usages))
        elif isinstance(thing, io.IOBase):
            self.add(name if isinstance(name := getattr(thing, "name", None), str) else None)
        elif isinstance(thing, types.BuiltinFunctionType):
            self.write(thing.__name__)
            if not isinstance(thing.__self__, (types.ModuleType, type(None))):  # As in `label_of = labels.get`.
                self.add(thing.__self__)
        elif hasattr(thing, "get_config") and not hasattr(thing, "on_epoch_end"):
            self.add(kind)
            self.add(config_of(thing))
            self._add_named({name: value for name, value in own.items() if _is_plain_setting(name, value)}, set())
        elif all(map(ownership.is_users, kind.__mro__[:-1])) and not _changed_by(kind):
            self.add(kind)
            self._keep_record(thing, own, only_mentioned=False) if self.usages else self._add_items(own.items())
        else:
            self._add_inner_parts(thing, own)

    def _add_inner_parts(self, thing: object, own: dict[str, object]) -> None:
        kind: Any = type(thing)
        self.add(kind)
        is_library, before = not ownership.is_users(kind), self._place
        if before.library_depth < DEEPEST_LIBRARY_OBJECT:
            is_callback = hasattr(thing, "on_epoch_end")
            is_foreign = before.is_foreign or (is_library and not is_callback)
            self._place = before._replace(library_depth=before.library_depth + is_library, is_foreign=is_foreign)
            changed = _changed_by(kind)
            if self._settings_only and is_callback:
                own = {name: value for name, value in own.items() if not name.startswith(_SET_BY_KERAS)}
                # A setting counts even if the callback adjusts it, as Keras flips the sign of min_delta.
                for name in sorted(changed & own.keys() & inspect.signature(kind.__init__).parameters.keys()):
                    own[f"given {name}"] = abs(value) if isinstance(value := own[name], (int, float)) else value
            self._add_named(own, changed, is_internal=is_library)
            if not own and isinstance(thing, Iterator):  # Such as zip or itertools.cycle.
                self._add_items(each for each in gc.get_referents(thing) if not isinstance(each, type))
            elif not (hasattr(thing, "__dict__") or before.is_internal or _holds_no_data(kind)):
                self._add_as_pickled(thing)
            self._place = before

    def _add_as_pickled(self, thing: object) -> None:
        """For a value that keeps its contents out of Python's sight, as a Decimal or a regular expression does."""
        reduce = copyreg.dispatch_table.get(type(thing))
        try:
            parts = reduce(thing) if reduce else thing.__reduce_ex__(4)
        except TypeError:
            self.is_complete = False
        else:
            self.add(parts if isinstance(parts, str) else parts[1:])


_PLACES = (str, os.PathLike, type(None))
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
        config = thing.get_config()
        omitted = {name: value for name, value in compat.function_options(thing).items() if name not in config}
        return clean({**config, **omitted} if omitted else config)
    except Exception:  # A class of the script's need not have one.
        return None


def _is_plain_setting(name: str, value: object) -> bool:
    is_setting = isinstance(value, (bool, int, float, str, types.FunctionType))
    return is_setting and name[0] != "_" and name not in ("name", "built", "stop_training")


def _is_data(value: object) -> bool:
    return code.is_data(value) or isinstance(value, (str, tuple))


def _is_class_setting(name: str, value: object) -> bool:
    return name[0] != "_" or (_is_data(value) and not name.endswith("__"))


def _holds_no_data(kind: type) -> bool:
    """Properties and locks, and classes whose slots have been read."""
    return hasattr(kind, "__get__") or kind.__module__ == "_thread" or hasattr(kind, "__slots__")


def _flattened(value: object) -> Iterator[object]:
    if isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _flattened(item)
    else:
        yield value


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
    usages = ((code.usage_of(each.__code__), (*each.__code__.co_varnames[:1], kind.__name__)) for each in later)
    return frozenset(name for usage, own in usages for owner, name in usage.stores | usage.mutated if owner in own)


def sample_of(path: Any) -> bytes | None:
    """The size and both ends of the file that this may name."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(path, (str, bytes, os.PathLike)) and stat.S_ISREG((status := os.stat(path)).st_mode):
            with open(path, "rb") as file:
                start = file.read(SAMPLED_BYTES)
                file.seek(max(0, status.st_size - SAMPLED_BYTES))
                return hashlib.sha256(b"%d" % status.st_size + start + file.read(SAMPLED_BYTES)).digest()
    return None
