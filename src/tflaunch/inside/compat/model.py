"""The seam between tflaunch and a Keras: what replicas and checkpoints need to know and do with a model."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any, NamedTuple, Protocol, TypeVar

from tflaunch.inside.compat import tensorflow
from tflaunch.inside.compat.protocols import Layer, Metric, Model, Nest, Optimizer, Storage, Tensor, Variable

Thing = TypeVar("Thing")


class Mode(enum.Enum):
    """The kind of a call or a step. The value is the word in Keras's names, as in `train_step`."""

    TRAIN = "train"
    TEST = "test"
    PREDICT = "predict"


class Computation(NamedTuple):
    """A compiled loss or metric, with the function that it wraps and that function's options, if any."""

    owner: object
    function: object
    options: dict[str, object]


class ModelAdapter(Protocol):
    """A model, seen the same way whichever Keras made it. Each Keras has one implementation."""

    model: Model
    # The library's public module, for its classes and utilities.
    keras: ModuleType
    variable_type: type

    # Mirroring. Keras 3 points its variable at other storage. Keras 2's variable is its own storage, and has to
    # be changed in place.
    def storage(self, variable: Variable) -> Storage: ...
    def redirect(self, variable: Variable, storage: Storage) -> None: ...

    # The pieces of Keras's built-in step.
    def forward(self, x: Nest, training: bool) -> Nest: ...
    def compute_loss(self, x: Nest, y: Nest, y_pred: Nest, sample_weight: Nest, training: bool) -> Tensor: ...
    def track_loss(self, loss: Tensor, rows: Tensor | int) -> None: ...
    def mask_of(self, output: Tensor) -> Tensor | None: ...
    def logits_of(self, output: Tensor) -> Tensor | None: ...
    def annotate(self, output: Tensor, mask: Tensor | None, logits: Tensor | None) -> None: ...
    def added_loss(self) -> Tensor:
        """The sum of the regularizers' losses and of those from `add_loss`."""

    def traces_with_dataset_shapes(self) -> bool:
        """Whether Keras traces a step for the dataset's shapes, as opposed to those of the batch at hand."""

    # What the model is made of.
    def layers(self) -> list[Layer]: ...
    def is_built_in(self, thing: object) -> bool: ...
    def adds_loss(self, layer: Layer) -> bool: ...
    def draws_random_numbers(self, layer: Layer) -> bool: ...
    def declares_aggregation(self, weight: Variable) -> bool: ...
    def learning_rate_of(self, optimizer: Optimizer) -> object: ...
    def loss_tracker(self) -> Metric: ...
    def compiled_losses(self) -> list[Computation]: ...
    def compiled_metrics(self) -> list[Computation]: ...
    def metrics_fed_by_compile(self) -> list[Metric]: ...
    def known_differences(self) -> Iterator[str]:
        """Why this release of Keras would give this model other numbers on replicas."""

    # State outside the model, for checkpoints.
    def global_seed_state(self, create: bool) -> Variable | None: ...
    def set_up_monitoring(self, callback: Any) -> None: ...

    def has_own_strategy(self) -> bool:
        return not tensorflow.is_default(self.model.distribute_strategy)

    def step(self, mode: Mode) -> Callable[[Nest], Nest]:
        step: Callable[[Nest], Nest] = getattr(self.model, f"{mode.value}_step")
        return step

    def overrides(self, *methods: str) -> bool:
        """Whether the model has its own version of any of these methods."""
        own = {name: getattr(getattr(self.model, name), "__func__", None) for name in methods}
        return any(function is not getattr(self.keras.Model, name) for name, function in own.items())

    def held_by_layers(self, kind: type) -> list[Any]:
        """Objects of this kind that the model or its layers keep as attributes, or in a list or dict that they keep."""
        values = (value for layer in self.layers() for value in vars(layer).values())
        return _distinct(item for value in values for item in _items(value) if isinstance(item, kind))

    def optimizers(self) -> list[Optimizer]:
        return self.held_by_layers(self.keras.optimizers.Optimizer)

    def inner_optimizers(self) -> list[Optimizer]:
        """The optimizers themselves, without loss scaling around them."""
        return [getattr(each, "inner_optimizer", each) for each in self.optimizers()]

    def training_variables(self) -> list[Variable]:
        """The Keras variables that training changes: weights, random states and the optimizers' own."""
        return _distinct(variable for owner in (self.model, *self.optimizers()) for variable in owner.variables)


def _items(value: object) -> Iterable[object]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else [value]


def _distinct(things: Iterable[Thing]) -> list[Thing]:
    return list({id(thing): thing for thing in things}.values())
