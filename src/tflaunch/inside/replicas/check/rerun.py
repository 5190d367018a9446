"""Running a traced step so that the rows' results can be compared, and so that it leaves no mark but on variables.

The trace is copied and the copy is edited, so nothing that TensorFlow keeps for the script is touched.
"""

from __future__ import annotations

import itertools
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tflaunch.inside.compat import graphs
from tflaunch.inside.compat.protocols import Nest, Storage, Tensor
from tflaunch.inside.replicas.batch_norm import USES_BATCH_STATISTICS

NOISE = re.compile(r"Random|Multinomial|TruncatedNormal|Shuffle$|Sampler$|SampleDistorted|^Stateful(Uniform|Standard)")
# Operations whose first input is the shape of their noise.
FIXABLE_NOISE = re.compile(
    r"(Stateless)?(RandomUniform(Int)?|Random(Standard)?Normal|TruncatedNormal)(V2)?|StatelessRandomGammaV\d"
)
# High, so that dropout keeps every unit.
FIXED_DRAW = 0.93
PYTHON_CALL = re.compile(r"PyFunc")
REPORT = re.compile(r"PrintV2|Write\w*Summary|FlushSummaryWriter")
IRREVERSIBLE = re.compile(r"LookupTable(Insert|Remove)|Queue(En|De)queue|IteratorGetNext|^WriteFile|^Save")
_copies = itertools.count()


class Rerun:
    """In the copy, random numbers are a fixed value, batch norm uses its moving statistics, and nothing is logged."""

    def __init__(self, concrete: Any) -> None:
        self.concrete = concrete
        library = list(concrete.graph.as_graph_def().library.function)
        main = type(concrete.function_def)()
        main.CopyFrom(concrete.function_def)
        functions = [main, *library]
        suffix = f"_check_{next(_copies)}"
        names = {each.signature.name: each.signature.name + suffix for each in functions}
        self.has_noise = self.has_other_noise = self.has_batch_norm = self.calls_python = False
        self.irreversible: str | None = None
        self.dtypes: set[int] = set()
        for function in functions:
            function.signature.name = names[function.signature.name]
            self._edit(function, names)
            graphs.add_function(function)
        self._name = main.signature.name
        # It must not refer to this trace, which leads to the model and would keep that in memory.
        self.close = weakref.finalize(self, _remove_functions, [each.signature.name for each in functions])
        self.close.atexit = False

    def __call__(self, arguments: Sequence[Nest], stand_ins: Mapping[int, Storage]) -> Nest:
        """`stand_ins` are used in place of the variables whose handles have these ids."""
        captured = [
            stand_ins[id(each)].handle if id(each) in stand_ins else each for each in self.concrete.captured_inputs
        ]
        given = [each for each in tf.nest.flatten(arguments, expand_composites=True) if each is not None]
        config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
        config.graph_options.rewrite_options.disable_meta_optimizer = True  # It would cost more than it saves.
        outputs: list[Tensor] = tf.raw_ops.StatefulPartitionedCall(
            args=[*given, *captured],
            Tout=[each.dtype for each in self.concrete.outputs],
            f=self._name,
            config_proto=config.SerializeToString(),
        )
        return tf.nest.pack_sequence_as(self.concrete.structured_outputs, outputs or [], expand_composites=True)

    def _edit(self, function: Any, names: dict[str, str]) -> None:
        sources = [*(name for node in function.node_def for name in node.input), *function.ret.values()]
        used = {name.partition(":")[0] for name in sources}
        for node in list(function.node_def):
            node.op = names.get(node.op, node.op)
            for called in _functions_in(node.attr):
                called.name = names.get(called.name, called.name)
            if "T" in node.attr:
                self.dtypes.add(node.attr["T"].type)
            if node.op == "Const" and USES_BATCH_STATISTICS in node.name:
                node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(False))
                self.has_batch_norm = True
            elif FIXABLE_NOISE.fullmatch(node.op):
                _fix_noise(function, node)
                self.has_noise = True
            elif REPORT.fullmatch(node.op) or (PYTHON_CALL.search(node.op) and node.name not in used):
                _remove(node)
            elif IRREVERSIBLE.search(node.op):
                self.irreversible = node.op
            elif PYTHON_CALL.search(node.op):
                self.calls_python = True
            elif is_noise(node.op) or (node.op.startswith("FusedBatchNorm") and node.attr["is_training"].b):
                self.has_noise = self.has_other_noise = True


def _remove_functions(names: list[str]) -> None:
    for name in reversed(names):
        graphs.remove_function(name)


def is_noise(kind: str) -> bool:
    return bool(NOISE.search(kind)) and "RandomGet" not in kind and "Grad" not in kind and kind[0] != "_"


def _functions_in(attributes: Any) -> Iterator[Any]:
    for value in attributes.values():
        kind = value.WhichOneof("value")
        yield from [value.func] if kind == "func" else value.list.func if kind == "list" else ()


def _fix_noise(function: Any, node: Any) -> None:
    inputs = [name for name in node.input if not name.startswith("^")]
    after = node.input[len(inputs) :]
    dtype = node.attr["Tout" if "Tout" in node.attr else "dtype"].type
    index_type = node.attr["Tshape" if "Tshape" in node.attr else "T" if "T" in node.attr else "shape_dtype"].type
    if "Int" in node.op:
        value = inputs[-2]  # The lowest that it may draw.
    else:
        constant = function.node_def.add(name=f"{node.name}/fixed", op="Const", device=node.device)
        constant.attr["dtype"].type = dtype
        constant.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(tf.cast(FIXED_DRAW, dtype).numpy()))
        value = f"{constant.name}:output:0"
    _replace(node, "Fill", [inputs[0], value, *after])
    node.attr["T"].type, node.attr["index_type"].type = dtype, index_type


def _remove(node: Any) -> None:
    _replace(node, "NoOp", [name for name in node.input if name.startswith("^")])


def _replace(node: Any, kind: str, inputs: list[str]) -> None:
    node.op = kind
    node.input[:] = inputs
    node.ClearField("attr")
    node.ClearField("experimental_type")
