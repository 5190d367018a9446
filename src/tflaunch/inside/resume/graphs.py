"""A traced function's part of a checksum: its operations and constants, without their names and devices."""

from __future__ import annotations

import hashlib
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


class Sums(Protocol):
    is_complete: bool
    runs_python: bool
    has_state: bool

    def write(self, *parts: object) -> None: ...
    def add(self, value: Any) -> None: ...
    def add_drawn(self, value: object, drawn: bool = True) -> None: ...


def add_graph(sums: Sums, graph: Any, *, with_variables: bool) -> None:
    definition = graph.as_graph_def()
    library = {function.signature.name: function for function in definition.library.function}
    _add_nodes(sums, definition.node, [], [output.name for output in graph.outputs], library)
    variables = {id(variable.handle): variable for variable in graph.variables}
    for outside, inside in graph.captures:
        if id(outside) in variables:
            sums.add(variables[id(outside)] if with_variables else None)
        elif outside.dtype == tf.resource:
            sums.add(_contents_of_table(outside, inside))
        else:
            sums.add(outside)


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


def _contents_of_table(handle: Any, placeholder: Any) -> object:
    """A vocabulary's pairs in the order of their keys, or None for another kind of resource."""
    for user in placeholder.consumers():
        if user.type == "LookupTableFindV2":
            types = {"Tkeys": user.get_attr("Tin"), "Tvalues": user.get_attr("Tout")}
            keys, values = (part.numpy() for part in tf.raw_ops.LookupTableExportV2(table_handle=handle, **types))
            order: Any = np.argsort(keys.reshape(len(keys), -1)[:, 0]) if len(keys) else []
            return keys[order], values[order]
    return None
