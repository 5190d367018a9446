"""Taking a tf.data pipeline apart, and putting its stages on another input."""

from __future__ import annotations

import enum
from typing import Any

import tensorflow as tf

from tflaunch.inside.compat.protocols import Tensor
from tflaunch.inside.compat.target import Target

Dataset = Any
# A traced function from a flat list of tensors to another.
MapFunction = Any


class Kind(enum.Enum):
    MAP = enum.auto()
    BATCH = enum.auto()
    SHUFFLE = enum.auto()
    REPEAT = enum.auto()
    TAKE = enum.auto()
    SKIP = enum.auto()
    PREFETCH = enum.auto()
    OPTIONS = enum.auto()


_OPS = "tensorflow.python.data.ops"


def _stage(kind: Kind, name: str, *attributes: str) -> tuple[Kind, Target, list[Target]]:
    # TensorFlow 2.12 gave each stage a module of its own.
    places = (f"{_OPS}.{kind.name.lower()}_op:_{name}", f"{_OPS}.dataset_ops:{name}", f"{_OPS}.dataset_ops:_{name}")
    fields = [Target(*(f"{place}.{each}" for place in places), on_instances=True) for each in attributes]
    return kind, Target(*places), fields


_PARALLEL = ("_num_parallel_calls", "_deterministic")
_STAGES = (
    _stage(Kind.MAP, "MapDataset", "_map_func"),
    _stage(Kind.MAP, "ParallelMapDataset", "_map_func", *_PARALLEL),
    _stage(Kind.BATCH, "BatchDataset", "_batch_size", "_drop_remainder"),
    _stage(Kind.BATCH, "ParallelBatchDataset", "_batch_size", "_drop_remainder", *_PARALLEL),
    _stage(Kind.SHUFFLE, "ShuffleDataset", "_buffer_size", "_seed", "_seed2", "_reshuffle_each_iteration"),
    _stage(Kind.REPEAT, "RepeatDataset", "_count"),
    _stage(Kind.TAKE, "TakeDataset", "_count"),
    _stage(Kind.SKIP, "SkipDataset", "_count"),
    _stage(Kind.PREFETCH, "PrefetchDataset", "_buffer_size"),
    _stage(Kind.OPTIONS, "OptionsDataset"),
)
INPUTS = Target("tensorflow:data.Dataset._inputs", parameters="self")
FUNCTIONS = Target("tensorflow:data.Dataset._functions", parameters="self")
OPERATION = Target("tensorflow.python.framework.op_def_registry:get", parameters="name")
FOR_OWN_ROWS = (
    *(target for _, stage, fields in _STAGES for target in (stage, *fields)),
    *(INPUTS, FUNCTIONS, OPERATION),
)

# A shuffle's state can be had only from a copy of the pipeline before it, with all the data that this holds.
LARGEST_COPY_MIB = 256
_IGNORE_EXTERNAL_STATE = 1


def kind_of(stage: Dataset) -> Kind | None:
    return next((kind for kind, target, _ in _STAGES if type(stage) is target.get()), None)


def name_of(stage: Dataset) -> str:
    return type(stage).__name__.strip("_")


def input_of(stage: Dataset) -> Dataset:
    return stage._inputs()[0]


def inputs_of(stage: Dataset) -> list[Dataset]:
    return list(stage._inputs())


def implementation_of(stage: Dataset) -> Dataset | None:
    """The pipeline that one such as TFRecordDataset merely stands for."""
    inner = (vars(stage).get(name) for name in ("_impl", "_dataset"))
    return next((each for each in inner if isinstance(each, tf.data.Dataset)), None)


def held_by(stage: Dataset) -> list[object]:
    """Its tensors and settings."""
    values = (value for name, value in vars(stage).items() if not name.startswith(("_self_", "_name", "_tflaunch")))
    return [item for value in values for item in (value if isinstance(value, list) else [value])]


def all_stages(dataset: Dataset) -> list[Dataset]:
    found, waiting = {}, [dataset]
    while waiting:
        if id(stage := waiting.pop()) not in found:
            found[id(stage)] = stage
            waiting += stage._inputs()
    return list(found.values())


def map_function(stage: Dataset) -> MapFunction:
    return stage._map_func.function


def functions_of(stage: Dataset) -> list[MapFunction]:
    return [each.function for each in stage._functions()]


def parallel_calls(stage: Dataset) -> Tensor | None:
    return vars(stage).get("_num_parallel_calls")


def keeps_order(stage: Dataset) -> bool:
    return bool(vars(stage).get("_deterministic") != "false")


def is_stateful(operation: str) -> bool:
    """One that TensorFlow does not know may be."""
    definition = OPERATION.get()(operation)
    return definition is None or bool(definition.is_stateful)


def put_on(stage: Dataset, dataset: Dataset) -> Dataset:
    """The same stage with another input. Raises ValueError if it would not give the same order."""
    kind = kind_of(stage)
    if kind is Kind.SHUFFLE:
        return _same_shuffle(stage, dataset)
    if kind is Kind.BATCH:
        return dataset.batch(stage._batch_size, stage._drop_remainder)
    if kind is Kind.PREFETCH:
        return dataset.prefetch(int(stage._buffer_size))
    assert kind in (Kind.REPEAT, Kind.TAKE, Kind.SKIP)
    return getattr(dataset, kind.name.lower())(stage._count)


def _same_shuffle(stage: Dataset, dataset: Dataset) -> Dataset:
    """It shares the original's seed generator, so a pass over either one counts as a pass over both."""
    specs = tf.nest.flatten(dataset.element_spec)
    shuffled = tf.raw_ops.ShuffleDatasetV3(
        input_dataset=tf.data.experimental.to_variant(dataset),
        buffer_size=stage._buffer_size,
        seed=stage._seed,
        seed2=stage._seed2,
        seed_generator=_seed_generator(stage),
        reshuffle_each_iteration=stage._reshuffle_each_iteration,
        output_types=[spec.dtype for spec in specs],
        output_shapes=[spec.shape for spec in specs],
    )
    return tf.data.experimental.from_variant(shuffled, dataset.element_spec)


def _seed_generator(shuffle: Dataset) -> Tensor:
    if sum(map(_held_bytes, all_stages(shuffle))) > LARGEST_COPY_MIB * 2**20:
        raise ValueError(f"a shuffle follows a map of more than {LARGEST_COPY_MIB} MiB of arrays; shuffle first")
    copy = tf.raw_ops.DatasetToGraphV2(
        input_dataset=tf.data.experimental.to_variant(shuffle), external_state_policy=_IGNORE_EXTERNAL_STATE
    )
    nodes = {node.name: node for node in tf.compat.v1.GraphDef.FromString(copy.numpy()).node}
    last = nodes[next(node for node in nodes.values() if node.op == "_Retval").input[0]]
    if last.op != "ShuffleDatasetV3":
        raise ValueError(f"the state of a {last.op} cannot be shared")
    handle: Tensor = tf.io.parse_tensor(nodes[last.input[4]].attr["value"].tensor.SerializeToString(), tf.resource)
    return handle


def _held_bytes(stage: Dataset) -> int:
    def size(tensor: Any) -> int:
        if tensor.dtype == tf.string:
            return int(tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64)))
        return int(tensor.shape.num_elements() * tensor.dtype.size) if tensor.dtype.is_numpy_compatible else 0

    held = [*vars(stage).get("_tensors", ()), *(each for f in functions_of(stage) for each in f.captured_inputs)]
    return sum(map(size, held))
