"""Every private name of Keras 3 that tflaunch relies on, and what differs between its releases."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from tflaunch.inside.compat.model import Computation, ModelAdapter
from tflaunch.inside.compat.protocols import DatasetIterator, Model, Nest, Optimizer, Storage, Tensor, Variable
from tflaunch.inside.compat.target import Target
from tflaunch.inside.compat.trainer import Trainer
from tflaunch.releases import release_of

TRAINER = Trainer("keras")
SAVING = (
    Target("keras.src.saving.saving_api:save_model", parameters="model filepath"),
    Target("keras.src.saving.saving_api:save_weights", parameters="model filepath"),
    Target("keras:Model.export", parameters="self filepath"),
)
LOSS_SCALING = tuple(
    Target(f"keras.src.losses.loss:{verb}_loss_for_distribution", parameters="value", since=(3, 8))
    for verb in ("scale", "unscale")
)
NEXT_SEED = Target("keras:random.SeedGenerator.next", parameters="self")
DTYPE_POLICY = Target("keras:config.dtype_policy", parameters="")
SET_BACKEND = Target("keras:config.set_backend", parameters="backend")
GET_GLOBAL = Target("keras.src.backend.common.global_state:get_global_attribute", parameters="name")
GLOBAL_SEEDS = Target("keras.src.random.seed_generator:global_seed_generator", parameters="")
SUPPORTS_JIT = Target("keras.src.trainers.trainer:model_supports_jit", parameters="model")
VARIABLE = Target("keras.src.backend:Variable")
FLATTEN_LAYERS = Target("keras:Model._flatten_layers", parameters="self")
SET_MONITOR_OP = Target("keras:callbacks.EarlyStopping._set_monitor_op", parameters="self")
_ARRAYS = "keras.src.trainers.data_adapters.array_data_adapter:ArrayDataAdapter"
DATASET_OF_ARRAYS = Target(f"{_ARRAYS}.get_tf_dataset", parameters="self")
JOIN_PREDICTIONS = Target("keras.src.backend.tensorflow.trainer:potentially_ragged_concat", parameters="tensors")
SHUFFLE_SETTING = Target(f"{_ARRAYS}._shuffle", on_instances=True)

FOR_LOOPS = (VARIABLE, FLATTEN_LAYERS)
FOR_CHECKPOINTS = (GET_GLOBAL, GLOBAL_SEEDS, SET_MONITOR_OP)
UPDATES = (
    Target("keras:optimizers.Optimizer.apply", parameters="self grads trainable_variables"),
    Target("keras:optimizers.LossScaleOptimizer.apply", parameters="self grads trainable_variables"),
)
APPLY_MASK = Target("keras.src.losses.loss:apply_mask", parameters="sample_weight mask dtype reduction")
ADD_LOSS = Target("keras:Layer.add_loss", parameters="self loss")
BATCH_STATISTICS = Target("keras:layers.BatchNormalization._moments", parameters="self inputs")
SET_GLOBAL = Target("keras.src.backend.common.global_state:set_global_attribute", parameters="name value")
FOR_REPLICAS = (
    GET_GLOBAL,
    SET_GLOBAL,
    Target("keras:Model._symbolic_build", parameters="self"),
    *(
        Target(place, on_instances=True)
        for place in (
            *(f"keras:Model.{name}" for name in ("_losses", "_seed_generators", "_compile_loss", "_compile_metrics")),
            "keras:metrics.MeanMetricWrapper._fn",
            "keras:metrics.MeanMetricWrapper._fn_kwargs",
            "keras.src.backend:Variable._value",
            "keras.src.trainers.compile_utils:CompileMetrics._flat_metrics",
            "keras.src.trainers.compile_utils:CompileMetrics._flat_weighted_metrics",
        )
    ),
    Target("keras.src.trainers.compile_utils:CompileLoss._flat_losses", on_instances=True, since=(3, 7)),
)


def forget_global_seeds() -> None:
    """The next unseeded random operation makes a new generator, from Python's."""
    SET_GLOBAL.get()("global_seed_generator", None)


def sums_gradients_in_a_scope() -> bool:
    """Whether Keras's own `fit` under a strategy leaves the loss undivided by the number of replicas."""
    return not LOSS_SCALING[0].is_expected()


def shuffles_arrays_at_random() -> bool:
    """From 3.16 on, the order of the rows is the same in every process."""
    return release_of(sys.modules["keras"].__version__) < (3, 16)


def shuffles_within_batches(arrays: Any) -> bool:
    return bool(arrays._shuffle == "batch")


def has_dtype_policy() -> bool:
    return GET_GLOBAL.get()("dtype_policy") is not None


class Keras3Model(ModelAdapter):
    averages_masked_losses = True
    returns_short_execution = True

    def __init__(self, model: Model) -> None:
        self.model = model
        self.keras = sys.modules["keras"]
        self.variable_type = VARIABLE.get()
        self.optimizer_types = (self.keras.optimizers.Optimizer,)
        self._private: Any = model
        self._release = release_of(self.keras.__version__)

    def is_compiled(self) -> bool:
        return self.model.compiled

    def uses_xla(self) -> bool:
        return bool(self.model.jit_compile)

    def steps_per_execution(self) -> int:
        return self.model.steps_per_execution

    def traces_with_dataset_shapes(self) -> bool:
        return self._release < (3, 16) or self.model.steps_per_execution > 1

    def drops_last_steps(self) -> bool:
        return self._release < (3, 7) and self.model.steps_per_execution > 1

    def prepare(self, function: Any, iterator: DatasetIterator) -> None:
        pass

    def build_for(self, batch: Nest) -> None:
        with contextlib.suppress(Exception):  # The trace has the better error, or takes what this does not.
            self._private._symbolic_build(data_batch=batch)

    def added_losses(self) -> list[list[Tensor]]:
        return [layer._losses for layer in self._private._flatten_layers()]

    def thread_state(self) -> Callable[[], None]:
        return functools.partial(SET_GLOBAL.get(), "global_seed_generator", GET_GLOBAL.get()("global_seed_generator"))

    def showing_batch_statistics(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def corrects_moving_variance(self, layer: Any) -> bool:
        return False

    def keeping_seeds(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def storage(self, variable: Any) -> Storage:
        storage: Storage = variable._value if isinstance(variable, self.variable_type) else variable
        return storage

    def is_built_in(self, thing: object) -> bool:
        return str(getattr(thing, "__module__", "")).startswith("keras.src.")

    def draws_random_numbers(self, layer: Any) -> bool:
        return bool(layer._seed_generators)

    def aggregation_of(self, weight: Variable) -> str | None:
        # Up to 3.7 the default is "mean", which cannot be told from a "mean" that was asked for.
        default = "none" if self._release >= (3, 8) else "mean"
        return None if weight.aggregation in ("none", default) else weight.aggregation

    def variables_of(self, optimizer: Optimizer) -> list[Variable]:
        return optimizer.variables

    def compiled_losses(self) -> list[Computation]:
        compiled = getattr(self.model, "_compile_loss", None)  # Keras 3.5 sets it in `compile`.
        if compiled is None or not compiled.built:
            return []
        losses = [each.loss for each in compiled._flat_losses] if self._release >= (3, 7) else compiled.flat_losses
        return [
            Computation(loss, getattr(loss, "fn", None), getattr(loss, "_fn_kwargs", {})) for loss in losses if loss
        ]

    def compiled_metrics(self) -> list[Computation]:
        compiled = getattr(self.model, "_compile_metrics", None)
        groups = compiled._flat_metrics + compiled._flat_weighted_metrics if compiled and compiled.built else []
        metrics = [metric for group in groups if group for metric in group.metrics]
        return [Computation(each, getattr(each, "_fn", None), getattr(each, "_fn_kwargs", {})) for each in metrics]

    def global_seed_state(self, create: bool) -> Variable | None:
        generator = GLOBAL_SEEDS.get()() if create else GET_GLOBAL.get()("global_seed_generator")
        return None if generator is None else generator.state

    def set_up_monitoring(self, callback: Any) -> None:
        callback._set_monitor_op()
