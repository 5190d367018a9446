"""A traced function as TensorFlow writes it out: its nodes, and the functions that these call."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import tensorflow as tf


class Definition:
    def __init__(self, graph: Any) -> None:
        written = graph.as_graph_def()
        self.nodes = written.node
        self.functions = {function.signature.name: function for function in written.library.function}
        self.outputs = [output.name for output in graph.outputs]
        self.text_outputs = [output.name for output in graph.outputs if output.dtype in (tf.string, tf.variant)]

    def all_nodes(self) -> Iterator[Any]:
        yield from self.nodes
        for function in self.functions.values():
            yield from function.node_def

    def called_by(self, node: Any) -> list[Any]:
        if not self.functions:
            return []
        named = (each.name for _, value in sorted(node.attr.items()) for each in (value.func, *value.list.func))
        return [self.functions[name] for name in (node.op, *named) if name in self.functions]

    def texts(self) -> Iterator[bytes]:
        for node in self.all_nodes():
            if node.op == "Const":
                yield from node.attr["value"].tensor.string_val

    def draws_without_variables(self) -> bool:
        """Whether it draws random numbers from a state that TensorFlow keeps to itself."""
        return any("seed2" in node.attr for node in self.all_nodes())


def input_nodes(node: Any) -> list[str]:
    return [tensor.partition(":")[0] for tensor in node.input if not tensor.startswith("^")]
