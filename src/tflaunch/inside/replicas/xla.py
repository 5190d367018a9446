"""Compiling a traced step with XLA, which cannot compile the exchanges between replicas.

The trace is cut at those exchanges. A usual step becomes two programs on each device: the forward pass, the loss and
the backward pass; and the update. Nothing here knows what the step's Python does.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tflaunch.inside.compat import graphs
from tflaunch.inside.compat.protocols import Nest
from tflaunch.inside.replicas.mirrors import device_of
from tflaunch.inside.replicas.stages import Node, stages_of

_numbers = itertools.count()


class CompiledStep:
    def __init__(self, concrete: Any, devices: Sequence[str]) -> None:
        # It also keeps the functions that the programs call, such as a loop's body.
        self.concrete = concrete
        # Read once, as each reading takes new keys for the collectives.
        self._captured = concrete.captured_inputs
        self.has_uncompiled_loops = False
        self._main = type(concrete.function_def)()
        self._main.CopyFrom(concrete.function_def)
        self._name = self._main.signature.name = f"tflaunch_step_{next(_numbers)}"
        self._nodes = list(concrete.function_def.node_def)
        arguments = {each.op for each in concrete.graph.inputs}
        self._operations = [each for each in concrete.graph.get_operations() if each not in arguments]
        if [each.type for each in self._operations] != [each.op for each in self._nodes]:
            raise ValueError("this TensorFlow writes a function's operations in another order")
        self._places = {node.name: place for place, node in enumerate(self._nodes)}
        functions = [*self._cut(self._programs_of_nodes(devices)), self._main]
        for function in functions:
            graphs.add_function(function)
            weakref.finalize(self, graphs.remove_function, function.signature.name).atexit = False
        del self._main, self._nodes, self._operations, self._places

    def __call__(self, arguments: Nest) -> Nest:
        """Within a trace."""
        given = [each for each in tf.nest.flatten(arguments, expand_composites=True) if each is not None]
        wanted = self.concrete.outputs
        outputs = tf.raw_ops.StatefulPartitionedCall(
            args=[*given, *self._captured], Tout=[each.dtype for each in wanted], f=self._name
        )
        shaped = iter([tf.ensure_shape(got, like.shape) for got, like in zip(outputs if wanted else (), wanted)])
        structure = self.concrete.structured_outputs
        flat = [None if each is None else next(shaped) for each in tf.nest.flatten(structure, expand_composites=True)]
        return tf.nest.pack_sequence_as(structure, flat, expand_composites=True)

    def _source(self, reference: str) -> int | None:
        """The place of the node behind an input. None is an argument."""
        return self._places.get(reference.lstrip("^").partition(":")[0])

    def _is_constant(self, place: int | None) -> bool:
        return place is not None and self._nodes[place].op == "Const" and not self._nodes[place].input

    def _programs_of_nodes(self, devices: Sequence[str]) -> list[tuple[str, int] | None]:
        by_device = {device_of(each): each for each in devices}
        # What a strategy does around an exchange is compiled too: packing and unpacking, and any sum without NCCL.
        owners = [
            graphs.compiled_for(each) or (None if each.op_def.is_stateful else by_device.get(device_of(each.device)))
            for each in self._operations
        ]
        programs = self._staged(owners)
        # A loop's saved state cannot pass from one program to another.
        lists = [
            (place, self._source(reference))
            for place, (node, operation) in enumerate(zip(self._nodes, self._operations))
            for reference, tensor in zip(node.input, operation.inputs)
            if tensor.dtype == tf.variant
        ]
        if any(source is None or programs[place] != programs[source] for place, source in lists):
            for place in {place for pair in lists for place in pair if place is not None}:
                owners[place] = None
            self.has_uncompiled_loops = True
            programs = self._staged(owners)
        return programs

    def _staged(self, owners: list[str | None]) -> list[tuple[str, int] | None]:
        of_batch = len(self.concrete.graph.inputs) - len(self._captured)
        batch = {each.name for each in self._main.signature.input_arg[:of_batch]}
        after = [
            [place for place in map(self._source, node.input) if place is not None and not self._is_constant(place)]
            for node in self._nodes
        ]
        # Control edges are added last, and may lead from a later operation.
        order = _in_order(after)
        turn = {place: number for number, place in enumerate(order)}
        nodes = [
            Node(owners[place], [turn[each] for each in after[place]], not batch.isdisjoint(self._nodes[place].input))
            for place in order
        ]
        stages = stages_of(nodes)
        return [
            None if owner is None or self._is_constant(place) else (owner, stages[turn[place]])
            for place, owner in enumerate(owners)
        ]

    def _cut(self, keys: list[tuple[str, int] | None]) -> list[Any]:
        """Leave in the main function only what is not compiled, and a call of each program."""
        main = self._main
        programs = {
            key: _Program(type(main)(), f"{self._name}_program_{number}", key[0])
            for number, key in enumerate(dict.fromkeys(filter(None, keys)))
        }

        def outside(reference: str, dtype: int) -> str:
            source = self._source(reference)
            key = None if source is None else keys[source]
            return programs[key].export(reference, dtype) if key else reference

        del main.node_def[:]
        for node, operation, key in zip(self._nodes, self._operations, keys):
            program, inputs = programs[key] if key else None, []
            dtypes = [tensor.dtype.as_datatype_enum for tensor in operation.inputs]
            for reference, dtype in itertools.zip_longest(node.input, dtypes, fillvalue=0):
                source = self._source(str(reference))
                if not program:
                    inputs.append(outside(str(reference), int(dtype)))
                elif source is not None and (keys[source] == key or self._is_constant(source)):
                    if keys[source] != key:
                        program.add_constant(self._nodes[source])
                    inputs.append(str(reference))
                else:
                    inputs += program.take(outside(str(reference), int(dtype)), int(dtype))
            copy = program.add(node) if program else _added(main, node)
            copy.input[:] = inputs
        for name, node in list(main.control_ret.items()):
            main.control_ret[name] = outside(f"^{node}", 0)[1:]
        for program in programs.values():
            program.call_from(main)
        return [program.function for program in programs.values()]


class _Program:
    """A function for XLA. A dtype of 0 stands for a control edge."""

    def __init__(self, function: Any, name: str, device: str) -> None:
        self.function, self._name, self._device = function, name, device
        function.signature.name, function.signature.is_stateful = name, True
        function.attr[graphs.MUST_COMPILE].b = function.attr[graphs.NO_INLINING].b = True
        self._arguments: dict[str, str] = {}
        self._waits_for: dict[str, None] = {}
        self._results: dict[str, str] = {}
        self._constants: set[str] = set()

    def add(self, node: Any) -> Any:
        copy = _added(self.function, node)
        copy.device = ""
        return copy

    def add_constant(self, node: Any) -> None:
        if node.name not in self._constants:
            self._constants.add(node.name)
            self.add(node)

    def take(self, reference: str, dtype: int) -> list[str]:
        """The inputs that stand for the main function's `reference` here."""
        if not dtype:
            self._waits_for[reference] = None
            return []
        if reference not in self._arguments:
            self._arguments[reference] = name = f"tflaunch_argument_{len(self._arguments)}"
            self.function.signature.input_arg.add(name=name, type=dtype)
        return [self._arguments[reference]]

    def export(self, reference: str, dtype: int) -> str:
        """What the main function calls this program's `reference`."""
        if not dtype:
            if reference[1:] not in self.function.control_ret:
                self.function.control_ret[reference[1:]] = reference[1:]
                self.function.signature.control_output.append(reference[1:])
            return f"^{self._name}"
        if reference not in self._results:
            name = f"tflaunch_result_{len(self._results)}"
            self._results[reference] = f"{self._name}:output:{len(self._results)}"
            self.function.signature.output_arg.add(name=name, type=dtype)
            self.function.ret[name] = reference
        return self._results[reference]

    def call_from(self, main: Any) -> None:
        call = main.node_def.add(name=self._name, op="StatefulPartitionedCall", device=self._device)
        call.input[:] = [*self._arguments, *self._waits_for]
        call.attr["f"].func.name = self._name
        call.attr[graphs.MUST_COMPILE].b = True
        for key, arguments in (
            ("Tin", self.function.signature.input_arg),
            ("Tout", self.function.signature.output_arg),
        ):
            call.attr[key].list.SetInParent()
            call.attr[key].list.type.extend(each.type for each in arguments)


def _added(function: Any, node: Any) -> Any:
    copy = function.node_def.add()
    copy.CopyFrom(node)
    copy.attr.pop(graphs.COLOCATION, None)  # It names a node that may now be in another function.
    return copy


def _in_order(after: list[list[int]]) -> list[int]:
    """The places, each after those that it waits for."""
    waits = [len(each) for each in after]
    followers: list[list[int]] = [[] for _ in after]
    for place, earlier in enumerate(after):
        for each in earlier:
            followers[each].append(place)
    order = [place for place, count in enumerate(waits) if not count]
    for place in order:
        for follower in followers[place]:
            waits[follower] -= 1
            if not waits[follower]:
                order.append(follower)
    return order
