"""The private names that tflaunch needs to trace a step for several replicas, read the trace, and run a copy of it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tflaunch.inside.compat.protocols import Graph, Tensor
from tflaunch.inside.compat.target import Target
from tflaunch.inside.compat.tensorflow import CURRENT_CONTEXT

_PYTHON = "tensorflow.python"
_DISTRIBUTE = f"{_PYTHON}.distribute.distribute_lib"
PUSH_THREAD_MODE = Target(f"{_DISTRIBUTE}:_push_per_thread_mode", parameters="context")
POP_THREAD_MODE = Target(f"{_DISTRIBUTE}:_pop_per_thread_mode", parameters="")
MODE_WITHOUT_STRATEGY = Target(f"{_DISTRIBUTE}:_get_default_replica_mode", parameters="")
CAPTURE = Target(f"{_PYTHON}.framework.func_graph:FuncGraph.capture", parameters="self tensor")
RECORD_ON_TAPES = Target(
    *(f"{_PYTHON}.eager.{module}:record_operation" for module in ("record", "tape")),
    parameters="op_type output_tensors input_tensors backward_function",
)
_DEPENDENCIES = f"{_PYTHON}.framework.auto_control_deps_utils"
READ_ONLY_INPUTS = Target(f"{_DEPENDENCIES}:get_read_only_resource_input_indices_graph", parameters="func_graph")
READS_AND_WRITES = Target(f"{_DEPENDENCIES}:get_read_write_resource_inputs", parameters="op")
ADD_FUNCTION = Target(f"{_PYTHON}.eager.context:Context.add_function_def", parameters="self fdef")
REMOVE_FUNCTION = Target(f"{_PYTHON}.eager.context:Context.remove_function", parameters="self name")
ADD_LISTENER = Target(f"{_PYTHON}.framework.op_callbacks:add_op_callback", parameters="callback_fn")
REMOVE_LISTENER = Target(f"{_PYTHON}.framework.op_callbacks:remove_op_callback", parameters="op_callback")
AUTOGRAPH_STATE = Target(f"{_PYTHON}.autograph.core.ag_ctx:ControlStatusCtx", parameters="status")
AUTOGRAPH_ENABLED = Target(f"{_PYTHON}.autograph.core.ag_ctx:Status.ENABLED")
CONVERT = Target(f"{_PYTHON}.autograph.impl.api:tf_convert", parameters="f ctx")
XLA_CONTEXT = Target(f"{_PYTHON}.ops.control_flow_ops:XLAControlFlowContext")
FLOW_CONTEXTS = tuple(
    Target(f"{_PYTHON}.framework.ops:{name}")
    for name in (
        "Graph._get_control_flow_context",
        "Graph._set_control_flow_context",
        "Operation._get_control_flow_context",
    )
)
# Attributes of a function or a node.
MUST_COMPILE, NO_INLINING, COLOCATION = "_XlaMustCompile", "_noinline", "_class"
FOR_REPLICAS = (
    *(XLA_CONTEXT, *FLOW_CONTEXTS),
    *(PUSH_THREAD_MODE, POP_THREAD_MODE, MODE_WITHOUT_STRATEGY, CAPTURE, RECORD_ON_TAPES),
    *(READ_ONLY_INPUTS, READS_AND_WRITES, ADD_FUNCTION, REMOVE_FUNCTION, ADD_LISTENER, REMOVE_LISTENER),
    *(AUTOGRAPH_STATE, AUTOGRAPH_ENABLED, CONVERT, CURRENT_CONTEXT),
)

_VARIABLE = f"{_PYTHON}.ops.resource_variable_ops:ResourceVariable"
ASSIGNMENTS = tuple(
    Target(f"{_VARIABLE}.{name}", parameters=f"self {argument}")
    for name, argument in (("assign", "value"), ("assign_add", "delta"), ("assign_sub", "delta"))
)
OPERATION_SEED = Target(f"{_PYTHON}.framework.random_seed:get_seed", parameters="op_seed")
GENERATOR_KEY = Target("tensorflow:random.Generator._prepare_key_counter", parameters="self shape")
PAD_RAGGED = Target("tensorflow:RaggedTensor.to_tensor", parameters="self default_value name shape")


@contextlib.contextmanager
def without_strategy() -> Iterator[None]:
    """Within this, the thread runs as if it were outside any strategy."""
    PUSH_THREAD_MODE.get()(MODE_WITHOUT_STRATEGY.get()())
    try:
        yield
    finally:
        POP_THREAD_MODE.get()()


@contextlib.contextmanager
def tracing_for_xla(device: str | None) -> Iterator[None]:
    """Trace operations as in a compiled function, and have `compiled_for` name the device. None undoes that."""
    graph: Any = current_graph()
    before = graph._get_control_flow_context()
    graph._set_control_flow_context(None)
    if device:
        context = XLA_CONTEXT.get()()
        context.tflaunch_device = device
        graph._set_control_flow_context(context)
    try:
        yield
    finally:
        graph._set_control_flow_context(before)


def compiled_for(operation: Any) -> str | None:
    return getattr(operation._get_control_flow_context(), "tflaunch_device", None)


def replace_captures(graph: Any, substitute: Callable[[Tensor], Tensor | None]) -> None:
    """Where this graph would use a variable's handle, have it use `substitute(handle)`, unless that is None.

    A nested function keeps the original handle and is given the substitute when it is called, so its trace stays
    usable elsewhere. Tapes still find the gradient under the original variable.
    """
    capture, record = graph.capture, RECORD_ON_TAPES.get()

    def captured(tensor: Tensor, *rest: object, **options: object) -> object:
        if (other := substitute(tensor)) is None:
            return capture(tensor, *rest, **options)
        placeholder = capture(other, *rest, **options)
        record("captured_value", [placeholder], [tensor], lambda gradient: [gradient], lambda tangent: [tangent])
        return placeholder

    graph.capture = captured


def written_handles(graph: Any) -> list[Tensor]:
    """The handles of the variables that a traced function changes."""
    read_only, first = set(READ_ONLY_INPUTS.get()(graph)), len(graph.inputs) - len(graph.external_captures)
    written = [handle for index, handle in enumerate(graph.external_captures, first) if index not in read_only]
    # A table or a summary writer has no shape and dtype recorded on its handle.
    return [each for each in written if each.dtype.name == "resource" and getattr(each, "_handle_data", None)]


def written_inputs(operation: object) -> list[Any]:
    return list(READS_AND_WRITES.get()(operation)[1])


def autograph_enabled() -> contextlib.AbstractContextManager[object]:
    """AutoGraph's state inside a tf.function. Keras 2 converts a layer's `call` only in this state."""
    state: contextlib.AbstractContextManager[object] = AUTOGRAPH_STATE.get()(AUTOGRAPH_ENABLED.get())
    return state


def without_tf_function(function: Any) -> Callable[..., Any]:
    """The Python code of a tf.function, converted as it would be. Replicas cannot meet inside a nested function."""
    plain: Callable[..., Any] = getattr(function, "python_function", function)
    return CONVERT.get()(plain, autograph_enabled()) if plain is not function and function._autograph else plain


def current_graph() -> Graph:
    graph: Graph = sys.modules["tensorflow"].compat.v1.get_default_graph()
    return graph


def add_function(definition: object) -> None:
    ADD_FUNCTION.get()(CURRENT_CONTEXT.get()(), definition)


def remove_function(name: str) -> None:
    REMOVE_FUNCTION.get()(CURRENT_CONTEXT.get()(), name)
