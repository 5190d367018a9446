"""A traced function's part of a checksum: its operations and constants, without their names and devices."""

from __future__ import annotations

import functools
import hashlib
import inspect
import re
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from tflaunch.inside.compat import checkpoints as compat

NAMING_ATTRIBUTES = ("shared_name", "config_proto", "executor_type", "debug_name", "metadata", "container", "message")
SEED_ATTRIBUTES = ("seed", "seed2")
# The number that Keras gives a layer, in an assertion's message.
NUMBERED_NAME = re.compile(rb"_\d+(?=[/:])")

# The first argument of an operation that reads files.
FILE_ARGUMENTS = ("filename", "filenames", "path", "pattern", "patterns", "chunk_file")
# These pass their input's values on as they are.
PASSING_OPS = ("Identity", "Reshape", "Squeeze", "ExpandDims", "StridedSlice", "Pack", "Unpack", "TensorSliceDataset")
# The last inputs of these are the arguments of the functions that they call.
CALLING_OPS = ("PartitionedCall", "StatefulPartitionedCall", "If", "StatelessIf", "While", "StatelessWhile", "Case")


class Sums(Protocol):
    is_complete: bool
    runs_python: bool
    has_state: bool
    has_sampled_files: bool
    has_unseen_text: bool

    def write(self, *parts: object) -> None: ...
    def add(self, value: Any) -> None: ...
    def add_drawn(self, value: object, drawn: bool = True) -> None: ...


def add_graph(sums: Sums, graph: Any, *, with_variables: bool) -> None:
    definition = graph.as_graph_def()
    library = {function.signature.name: function for function in definition.library.function}
    _add_nodes(sums, definition.node, [], [output.name for output in graph.outputs], library)
    if _reads_files(definition.node, library):
        is_given = sums.has_sampled_files and not sums.has_unseen_text
        sums.is_complete &= is_given and _reads_only_given_files(definition.node, library)
    texts = [output.name for output in graph.outputs if output.dtype in (tf.string, tf.variant)]
    sums.has_unseen_text |= not _are_given(texts, definition.node)
    variables = {id(variable.handle): variable for variable in graph.variables}
    for outside, inside in graph.captures:
        if id(outside) in variables:
            sums.add(variables[id(outside)] if with_variables else None)
        elif outside.dtype != tf.resource:
            sums.add(outside)
        elif lookup := _lookup_in(inside.op.name, definition.node, library):
            sums.add(_contents_of_table(outside, lookup))
        else:  # An optimizer may use a variable by its handle alone.
            sums.add(None)
            sums.is_complete &= not with_variables and bool(tf.raw_ops.VarIsInitializedOp(resource=outside))


def draws_without_variables(graph: Any) -> bool:
    """Whether the graph draws random numbers from a state that TensorFlow keeps to itself."""
    definition = graph.as_graph_def()
    nodes = (*definition.node, *(node for function in definition.library.function for node in function.node_def))
    return any("seed2" in node.attr for node in nodes)


def _add_nodes(
    sums: Sums, nodes: Sequence[Any], inputs: list[str], outputs: list[str], library: dict[str, Any]
) -> None:
    numbers = {name: number for number, name in enumerate([*inputs, *(node.name for node in nodes)])}

    def source(tensor: str) -> tuple[int, str]:
        name, _, output = tensor.partition(":")
        return numbers[name], output

    for node in nodes:
        sums.write(node.op, [source(tensor) for tensor in node.input if not tensor.startswith("^")])
        for name in _functions_called(node, library):
            function = library[name]
            arguments = [argument.name for argument in function.signature.input_arg]
            returned = [function.ret[argument.name] for argument in function.signature.output_arg]
            _add_nodes(sums, function.node_def, arguments, returned, library)
        for name, value in sorted(node.attr.items()):
            _add_attribute(sums, name, value)
    sums.write([source(tensor) for tensor in outputs])


def _functions_called(node: Any, library: dict[str, Any]) -> Iterator[str]:
    named = (each.name for _, value in sorted(node.attr.items()) for each in (value.func, *value.list.func))
    return (name for name in (node.op, *named) if name in library)


def _add_attribute(sums: Sums, name: str, value: Any) -> None:
    if name.startswith("_") or name in NAMING_ATTRIBUTES or value.func.name or value.list.func:
        return
    if name == "token":
        sums.runs_python = True
        sums.add(compat.python_function(value.s.decode()))
    elif name in SEED_ATTRIBUTES:
        sums.has_state = True
        sums.add_drawn(value.i)
    elif len(value.tensor.string_val) == 1:
        sums.write(
            NUMBERED_NAME.sub(b"", value.tensor.string_val[0])
            if b":0" in value.tensor.string_val[0]
            else value.tensor.string_val[0]
        )
    else:
        sums.write(name, hashlib.sha256(value.SerializeToString(deterministic=True)).digest())


def _lookup_in(table: str, nodes: Sequence[Any], library: dict[str, Any]) -> Any:
    """A node that looks something up in this resource, here or in a function that is called."""
    for node in nodes:
        inputs = _input_nodes(node)
        if table not in inputs:
            continue
        if node.op == "LookupTableFindV2":
            return node
        for name in _functions_called(node, library) if node.op in CALLING_OPS or node.op in library else ():
            argument = library[name].signature.input_arg[inputs.index(table) - len(inputs)].name
            if found := _lookup_in(argument, library[name].node_def, library):
                return found
    return None


def _contents_of_table(handle: Any, lookup: Any) -> object:
    """A vocabulary's pairs in the order of their keys."""
    types = {"Tkeys": lookup.attr["Tin"].type, "Tvalues": lookup.attr["Tout"].type}
    keys, values = (part.numpy() for part in tf.raw_ops.LookupTableExportV2(table_handle=handle, **types))
    order: Any = np.argsort(keys.reshape(len(keys), -1)[:, 0]) if len(keys) else []
    return keys[order], values[order]


def _input_nodes(node: Any) -> list[str]:
    return [tensor.partition(":")[0] for tensor in node.input if not tensor.startswith("^")]


@functools.lru_cache(maxsize=None)
def _is_reader(op: str) -> bool:
    function = getattr(tf.raw_ops, op, None)
    return function is not None and next(iter(inspect.signature(function).parameters)) in FILE_ARGUMENTS


def _reads_files(nodes: Sequence[Any], library: dict[str, Any]) -> bool:
    called = (library[name].node_def for node in nodes for name in _functions_called(node, library))
    return any(_is_reader(node.op) for node in nodes) or any(_reads_files(each, library) for each in called)


def _reads_only_given_files(nodes: Sequence[Any], library: dict[str, Any]) -> bool:
    """Whether each file's name comes from the function's arguments as it is, as opposed to being put together here."""
    for node in nodes:
        if _is_reader(node.op) and not _are_given(node.input[:1], nodes):
            return False
        for body in (library[name].node_def for name in _functions_called(node, library)):
            if _reads_files(body, library) and not (
                _are_given(_input_nodes(node), nodes) and _reads_only_given_files(body, library)
            ):
                return False
    return True


def _are_given(tensors: Sequence[str], nodes: Sequence[Any]) -> bool:
    """Whether these hold no text but that of the function's arguments."""
    by_name = {node.name: node for node in nodes}
    names = [tensor.partition(":")[0] for tensor in tensors]
    while names:
        node = by_name.pop(names.pop(), None)
        if node is None or node.op == "Placeholder":
            continue
        if node.op not in PASSING_OPS and not (node.op == "Const" and node.attr["dtype"].type != tf.string):
            return False
        names += _input_nodes(node)
    return True
