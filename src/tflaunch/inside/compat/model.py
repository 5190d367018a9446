"""The seam between tflaunch and a Keras: what replicas and checkpoints need to know and do with a model."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, NamedTuple, Protocol, TypeVar

from tflaunch.inside.compat import graphs, tensorflow
from tflaunch.inside.compat.protocols import (
    DatasetIterator,
    Layer,
    Model,
    Nest,
    Optimizer,
    Storage,
    Tensor,
    Variable,
)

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
    optimizer_types: tuple[type, ...]
    # Whether a masked loss is a mean over the positions that count, and zero where there are none.
    averages_masked_losses: bool
    # Whether the last call of a step function returns its logs if the input ends before steps_per_execution.
    returns_short_execution: bool

    # Keras's step.
    def is_compiled(self) -> bool: ...
    def uses_xla(self) -> bool: ...
    def steps_per_execution(self) -> int: ...
    def traces_with_dataset_shapes(self) -> bool:
        """Whether Keras traces a step for the dataset's shapes, as opposed to those of the batch at hand."""

    def drops_last_steps(self) -> bool:
        """Whether Keras may skip the steps that are left over after an epoch's last whole execution."""

    def prepare(self, function: Any, iterator: DatasetIterator) -> None:
        """Before a training step runs in place of Keras's `function`, do what Keras expects that to have done."""

    def build_for(self, batch: Nest) -> None:
        """Make the variables of the optimizer and the metrics, where that is quicker than a trace that makes them."""

    def added_losses(self) -> list[list[Tensor]]:
        """Each layer's own list of what it has given to `add_loss` in this thread's forward pass."""

    def thread_state(self) -> Callable[[], None]:
        """A function that gives another thread what Keras keeps for this one."""

    def showing_batch_statistics(self) -> AbstractContextManager[object]:
        """Within this, batch norm gets its mean and variance from the method that tflaunch patches."""

    def corrects_moving_variance(self, layer: Layer) -> bool:
        """Whether this batch norm would keep the unbiased variance, had its statistics not been shown."""

    def keeping_seeds(self) -> AbstractContextManager[object]:
        """Around a trace that one device would not make: it uses up none of the seeds that Keras draws as it traces."""

    # What the model is made of.
    def storage(self, variable: Variable) -> Storage: ...
    def is_built_in(self, thing: object) -> bool: ...
    def draws_random_numbers(self, layer: Layer) -> bool: ...
    def aggregation_of(self, weight: Variable) -> str | None:
        """How the weight's author asked for the replicas' changes to be combined, if at all."""

    def variables_of(self, optimizer: Optimizer) -> list[Variable]: ...
    def compiled_losses(self) -> list[Computation]: ...
    def compiled_metrics(self) -> list[Computation]: ...

    # State outside the model, for checkpoints.
    def global_seed_state(self, create: bool) -> Variable | None: ...
    def set_up_monitoring(self, callback: Any) -> None: ...

    def has_own_strategy(self) -> bool:
        return not tensorflow.is_default(self.model.distribute_strategy)

    def step(self, mode: Mode) -> Callable[[Nest], Nest]:
        """The code of one step, to be traced in the caller's graph."""
        return graphs.without_tf_function(getattr(self.model, f"{mode.value}_step"))

    def overrides(self, *methods: str) -> bool:
        """Whether the model has its own version of any of these methods."""
        own = {name: getattr(getattr(self.model, name), "__func__", None) for name in methods}
        return any(function is not getattr(self.keras.Model, name) for name, function in own.items())

    def layers(self) -> list[Layer]:
        return list(self.model._flatten_layers())  # type: ignore[attr-defined]

    def mask_of(self, output: Tensor) -> Tensor | None:
        return getattr(output, "_keras_mask", None)

    def logits_of(self, output: Tensor) -> Tensor | None:
        return getattr(output, "_keras_logits", None)

    def annotate(self, output: Any, mask: Tensor | None, logits: Tensor | None) -> None:
        if mask is not None:
            output._keras_mask = mask
        if logits is not None:
            output._keras_logits = logits

    def held_by_layers(self, kind: type | tuple[type, ...]) -> list[Any]:
        """Objects of this kind that the model or its layers keep as attributes, or in a list or dict that they keep."""
        values = (value for layer in self.layers() for value in vars(layer).values())
        return _distinct(item for value in values for item in _items(value) if isinstance(item, kind))

    def optimizers(self) -> list[Optimizer]:
        return self.held_by_layers(self.optimizer_types)

    def inner_optimizers(self) -> list[Optimizer]:
        """The optimizers themselves, without loss scaling around them."""
        return [getattr(each, "inner_optimizer", each) for each in self.optimizers()]

    def training_variables(self) -> list[Variable]:
        """The Keras variables that training changes: weights, random states and the optimizers' own."""
        of_optimizers = (variable for each in self.optimizers() for variable in self.variables_of(each))
        return _distinct([*self.model.variables, *of_optimizers])


def _items(value: object) -> Iterable[object]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else [value]


def _distinct(things: Iterable[Thing]) -> list[Thing]:
    return list({id(thing): thing for thing in things}.values())
