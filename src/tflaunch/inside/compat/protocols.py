"""The public faces of TensorFlow's and Keras's objects, as far as tflaunch uses them. Neither library has types."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

# Tensors, or their specs, in any nesting of tuples, lists and dicts, with None for a part that is absent.
Nest = Any


class Tensor(Protocol):
    shape: Any
    dtype: Any

    def numpy(self) -> Any: ...
    def __getitem__(self, rows: slice) -> Tensor: ...
    def __add__(self, other: object) -> Tensor: ...
    def __sub__(self, other: object) -> Tensor: ...
    def __mul__(self, other: object) -> Tensor: ...


class Variable(Tensor, Protocol):
    """A variable of a Keras model. Its value is kept in a `Storage`."""

    name: str
    path: str
    aggregation: str
    value: Tensor

    def assign(self, value: object) -> object: ...


class Storage(Tensor, Protocol):
    """A tf.Variable."""

    name: str
    device: str
    trainable: bool
    handle: Tensor

    def read_value(self) -> Tensor: ...
    def assign(self, value: object, read_value: bool = True) -> object: ...


class HasVariables(Protocol):
    name: str
    variables: list[Variable]


class Metric(HasVariables, Protocol):
    def result(self) -> Tensor: ...


class Optimizer(HasVariables, Protocol):
    learning_rate: float


class Layer(HasVariables, Protocol):
    built: bool
    trainable: bool
    activity_regularizer: object
    weights: list[Variable]
    trainable_weights: list[Variable]
    metrics: list[Metric]


class Model(Layer, Protocol):
    compiled: bool
    run_eagerly: bool
    jit_compile: bool
    stop_training: bool
    steps_per_execution: int
    optimizer: Optimizer
    distribute_strategy: Strategy
    train_step: Callable[[Nest], Nest]
    make_predict_function: Callable[[], object]


class CallbackList(Protocol):
    callbacks: list[Any]


class Strategy(Protocol):
    num_replicas_in_sync: int
    extended: Any

    def scope(self) -> AbstractContextManager[object]: ...
    def run(self, step: Callable[[], Nest]) -> Nest: ...
    def experimental_local_results(self, values: Nest) -> Sequence[Nest]: ...


class DatasetIterator(Protocol):
    element_spec: Nest

    def get_next_as_optional(self) -> Any: ...


class Graph(Protocol):
    variables: Sequence[Storage]
    inputs: Sequence[Any]
    # Each tensor from outside, with the placeholder that stands for it.
    captures: Iterable[tuple[Any, Any]]

    def get_operations(self) -> Sequence[Any]: ...


class Device(Protocol):
    device_type: str


class Context(Protocol):
    """TensorFlow's eager runtime."""

    config: Config

    def ensure_initialized(self) -> None: ...
    def list_physical_devices(self, kind: str) -> list[Device]: ...
    def list_logical_devices(self, kind: str) -> list[Device]: ...
    def get_visible_devices(self, kind: str) -> list[Device]: ...


class Config(Protocol):
    """A ConfigProto."""

    gpu_options: Any
    device_count: dict[str, int]
    intra_op_parallelism_threads: int
    inter_op_parallelism_threads: int
