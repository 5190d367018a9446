"""A checksum of values: arrays, settings, datasets and traced graphs.

Names that Keras numbers are left out, and paths in the project are relative, as those differ between runs of one thing.
"""

from __future__ import annotations

import collections
import datetime
import enum
import hashlib
import os
import random
import re
import types
from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import tensorflow as tf

from tflaunch.inside import ownership
from tflaunch.inside.compat import checkpoints as compat
from tflaunch.inside.compat.datasets import name_of
from tflaunch.inside.compat.definitions import Definition, input_nodes
from tflaunch.inside.watch import datasets
from tflaunch.protocol.messages import debug
from tflaunch.reuse.inputs import Project

CHUNK_BYTES = 1 << 24
SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
BY_REPR = (enum.Enum, range, slice, Number, datetime.date, datetime.timedelta, re.Pattern, np.dtype)
BY_REPR_IN_TENSORFLOW = (tf.DType, tf.TensorShape, tf.TypeSpec)
UNCOMPARED_KEYS = ("name", "shared_object_id", "jit_compile")
NAMING_ATTRIBUTES = ("shared_name", "config_proto", "executor_type", "debug_name", "metadata", "container", "message")
# The number that Keras gives a layer, in an assertion's message.
NUMBERED_NAME = re.compile(rb"_\d+(?=[/:])")
# The last inputs of these are the arguments of the functions that they call.
CALLING_OPS = ("PartitionedCall", "StatefulPartitionedCall", "If", "StatelessIf", "While", "StatelessWhile", "Case")
_TF_DATA = ("tensorflow.python.data.", "tensorflow.python.distribute.input_lib")


class Digest:
    """Two checksums: `drawn` for what chance may change in a rerun, such as a seed, and `fixed` for the rest."""

    def __init__(self, *values: object, project: Project | None = None) -> None:
        self._sums = (hashlib.sha256(), hashlib.sha256())
        self._project = project
        self._is_drawn = self._selected = False
        self._seen: list[dict[int, tuple[int, object]]] = [{}, {}]
        # Functions, generators and other objects that only their names stand for here.
        self.python: list[object] = []
        self.has_projects_code = False
        # False if some part cannot be looked into.
        self.is_complete = True
        self.reads_generator = self.reads_files = False
        self.has_state = self.has_text = False
        try:
            for value in values:
                self.add(value)
        except Exception as error:  # The script's objects may raise anything when they are looked at.
            debug(f"cannot look into a {type(value).__name__}: {error!r}")
            self.is_complete = False
        self._seen.clear()
        self.fixed, self.drawn = (each.hexdigest()[:32] for each in self._sums)

    def write(self, *parts: object) -> None:
        self._sums[self._is_drawn].update(repr(parts).encode())

    def add_drawn(self, value: object, drawn: bool = True) -> None:
        before, self._is_drawn = self._is_drawn, self._is_drawn or drawn
        self.add(value)
        self._is_drawn = before

    def add(self, value: Any) -> None:
        if isinstance(value, (*SCALARS, os.PathLike)):
            self.write(self._portable(value.item() if isinstance(value, np.generic) else value))
        elif isinstance(value, (*BY_REPR, *BY_REPR_IN_TENSORFLOW)):
            self.write(value)
        elif isinstance(value, tuple):  # Whether equal tuples are one object is up to the compiler.
            self._add_items(value)
        elif id(value) in (seen := self._seen[self._is_drawn]):
            self.write("again", seen[id(value)][0])
        else:
            seen[id(value)] = len(seen), value  # It is kept, so that no other value takes its id.
            self._add_once(value)

    def _portable(self, value: Any) -> object:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not (self._project and isinstance(value, (str, bytes)) and self._project.root in os.fsdecode(value)):
            return value
        self.has_text, text = True, self._project.portable(os.fsdecode(value))
        return text if isinstance(value, str) else os.fsencode(text)

    def _add_once(self, value: Any) -> None:
        if isinstance(value, Mapping):
            self._add_items(value.items())
        elif isinstance(value, (list, collections.deque, set, frozenset)):
            self._add_items(sorted(value, key=repr) if isinstance(value, (set, frozenset)) else value)
        elif isinstance(value, (tf.SparseTensor, tf.RaggedTensor)):
            self._add_items(tf.nest.flatten(value, expand_composites=True))
        elif isinstance(value, GENERATORS):
            self.add_drawn(random_state_of(value))
        elif isinstance(value, type):
            self.write(value.__name__)
            self.has_projects_code |= ownership.is_projects(value)
        elif isinstance(value, tf.types.experimental.ConcreteFunction):
            self._add_graph(value.graph, with_variables=True)
        elif isinstance(value, tf.Graph):
            self._add_graph(value, with_variables=False)
        elif is_array(value):
            self._add_array(value)
        elif isinstance(value, tf.data.Dataset) or type(value).__module__.startswith(_TF_DATA):
            self._add_dataset(value)
        else:
            self._add_object(value)

    def _add_items(self, items: Iterable[object]) -> None:
        items = list(items)
        self.write(len(items))
        for item in items:
            self.add(item)

    def _add_object(self, thing: Any) -> None:
        if hasattr(type(thing), "train_step"):
            self.write("a model")
        elif hasattr(type(thing), "get_config") and not hasattr(type(thing), "on_epoch_end"):
            self.add(type(thing))
            self.add(config_of(thing))
            for pair in vars(thing).items():
                if _is_setting(*pair):
                    self.add(pair)
        else:
            self.python.append(thing)
            is_function = isinstance(thing, (types.FunctionType, types.MethodType, types.BuiltinFunctionType))
            self.write(thing.__name__ if is_function else type(thing).__name__)
            file = thing.__code__.co_filename if isinstance(thing, types.FunctionType) else None
            self.has_projects_code |= ownership.is_projects_file(file) or ownership.is_projects(type(thing))

    def _add_array(self, array: Any) -> None:
        if getattr(array, "dtype", None) in (tf.resource, tf.variant) if tf.is_tensor(array) else False:
            self.is_complete = False
            return
        if is_variable(array):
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
            if chunk.dtype.kind in "OSUT":
                self.has_text = True
                self._add_items(chunk.reshape(-1).tolist())
            else:
                self._sums[self._is_drawn].update(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)

    def _add_dataset(self, dataset: object) -> None:
        if (parts := compat.parts_of(dataset)) is None:
            self.is_complete &= not hasattr(dataset, "__iter__")
            return
        if isinstance(dataset, tf.data.Dataset):
            reading = datasets.reading_of(dataset)
            self.is_complete &= reading.is_complete
            self.reads_files |= bool(reading.paths)
        if not compat.passes_through(dataset):
            self.write(name_of(dataset))
        before, self._selected = self._selected, self._selected or compat.selects_rows(dataset)
        for name, part in parts.items():
            self.has_state |= name in compat.SEED_ATTRIBUTES
            self.reads_generator |= name == "generator"
            self.add_drawn(part, name in compat.SEED_ATTRIBUTES and not self._selected)
        self._selected = before

    def _add_graph(self, graph: Any, *, with_variables: bool) -> None:
        """Its operations and constants, without their names and devices."""
        definition = Definition(graph)
        self._add_nodes(definition.nodes, [], definition.outputs, definition)
        variables = {id(variable.handle): variable for variable in graph.variables}
        for outside, inside in graph.captures:
            if id(outside) in variables:
                self.add(variables[id(outside)] if with_variables else None)
            elif outside.dtype != tf.resource:
                self.add(outside)
            elif lookup := _lookup_in(inside.op.name, definition.nodes, definition):
                self.add(_contents_of_table(outside, lookup))
            else:  # An optimizer may use a variable by its handle alone.
                self.add(None)
                self.is_complete &= not with_variables and bool(tf.raw_ops.VarIsInitializedOp(resource=outside))

    def _add_nodes(self, nodes: Sequence[Any], inputs: list[str], outputs: list[str], definition: Definition) -> None:
        numbers = {name: number for number, name in enumerate([*inputs, *(node.name for node in nodes)])}

        def source(tensor: str) -> tuple[int, str]:
            name, _, output = tensor.partition(":")
            return numbers[name], output

        for node in nodes:
            self.write(node.op, [source(tensor) for tensor in node.input if not tensor.startswith("^")])
            for function in definition.called_by(node):
                arguments = [argument.name for argument in function.signature.input_arg]
                returned = [function.ret[argument.name] for argument in function.signature.output_arg]
                self._add_nodes(function.node_def, arguments, returned, definition)
            for name, value in sorted(node.attr.items()):
                if not (name.startswith("_") or name in NAMING_ATTRIBUTES or value.func.name or value.list.func):
                    self._add_attribute(name, value)
        self.write([source(tensor) for tensor in outputs])

    def _add_attribute(self, name: str, value: Any) -> None:
        texts = value.tensor.string_val
        if name == "token":
            self.python.append(compat.python_function(value.s.decode()))
        elif name in ("seed", "seed2"):
            self.has_state = True
            self.add_drawn(value.i)
        elif len(texts) == 1:
            self.add(NUMBERED_NAME.sub(b"", texts[0]) if b":0" in texts[0] else texts[0])
        elif texts:
            self.has_text = True
            self._add_items([*texts, *(each.size for each in value.tensor.tensor_shape.dim)])
        else:
            self.write(name, hashlib.sha256(value.SerializeToString(deterministic=True)).digest())


def checksum(plain: object) -> str:
    return hashlib.sha256(repr(plain).encode()).hexdigest()[:32]


def is_variable(thing: object) -> bool:
    return hasattr(type(thing), "assign") and hasattr(type(thing), "trainable")


def is_array(value: object) -> bool:
    has_shape = hasattr(type(value), "shape") and not isinstance(value, (tf.SparseTensor, tf.RaggedTensor))
    return has_shape and (hasattr(type(value), "__array__") or isinstance(value, tf.Variable))


def is_drawn(variable: Any) -> bool:
    """Whether a new model draws this variable at random: a kernel or a seed. A bias that differs has been trained."""
    rank, dtype = len(variable.shape), tf.as_dtype(variable.dtype)
    return bool(rank == 1 if dtype.is_integer else rank > 1 and variable.trainable)


def random_state_of(generator: Any) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False) if isinstance(generator, np.random.RandomState) else generator.getstate()


def config_of(thing: Any, numbers: Mapping[str, int] | None = None) -> object:
    """Its `get_config()` without names. A mention of a layer in `numbers` becomes that number."""

    def clean(value: object) -> object:
        if isinstance(value, dict):
            is_code = value.get("class_name") == "__lambda__"  # With the file and line that it stands at.
            kept = {} if is_code else {key: item for key, item in value.items() if key not in UNCOMPARED_KEYS}
            return [(clean(key), clean(item)) for key, item in kept.items()]
        if isinstance(value, (list, tuple)):
            return [clean(item) for item in value]
        return (numbers or {}).get(value, value) if isinstance(value, str) else value

    try:
        config = thing.get_config()
        omitted = {name: value for name, value in compat.function_options(thing).items() if name not in config}
        return clean({**config, **omitted} if omitted else config)
    except Exception:  # A class of the script's need not have one.
        return None


def _is_setting(name: str, value: object) -> bool:
    is_plain = isinstance(value, (bool, int, float, str, types.FunctionType))
    return is_plain and name[0] != "_" and name not in ("name", "built", "stop_training")


def _lookup_in(table: str, nodes: Sequence[Any], definition: Definition) -> Any:
    """A node that looks something up in this resource, here or in a function that is called."""
    for node in nodes:
        if table not in (inputs := input_nodes(node)):
            continue
        if node.op == "LookupTableFindV2":
            return node
        for function in definition.called_by(node) if node.op in (*CALLING_OPS, *definition.functions) else ():
            argument = function.signature.input_arg[inputs.index(table) - len(inputs)].name
            if found := _lookup_in(argument, function.node_def, definition):
                return found
    return None


def _contents_of_table(handle: Any, lookup: Any) -> object:
    """A vocabulary's pairs in the order of their keys."""
    types = {"Tkeys": lookup.attr["Tin"].type, "Tvalues": lookup.attr["Tout"].type}
    keys, values = (part.numpy() for part in tf.raw_ops.LookupTableExportV2(table_handle=handle, **types))
    order: Any = np.argsort(keys.reshape(len(keys), -1)[:, 0]) if len(keys) else []
    return keys[order], values[order]
