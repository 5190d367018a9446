"""Every private name of Keras 3 that tflaunch relies on, and what differs between its releases."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from tflaunch.inside.compat.model import Computation, Mode, ModelAdapter
from tflaunch.inside.compat.protocols import Metric, Model, Nest, Storage, Tensor, Variable
from tflaunch.inside.compat.target import Target
from tflaunch.protocol.releases import release_of

LOOPS = {
    Mode.TRAIN: Target("keras:Model.fit", parameters="self"),
    Mode.TEST: Target("keras:Model.evaluate", parameters="self"),
    Mode.PREDICT: Target("keras:Model.predict", parameters="self"),
}
MAKE_FUNCTION = {
    mode: Target(f"keras:Model.make_{mode.value}_function", parameters="self") for mode in (Mode.TRAIN, Mode.TEST)
}
CALLBACK_EVENTS = {
    event: Target(f"keras:callbacks.CallbackList.{event}", parameters=f"self {argument}")
    for stage, argument in (("train", "logs"), ("epoch", "epoch"), ("train_batch", "batch"))
    for event in (f"on_{stage}_begin", f"on_{stage}_end")
}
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
VARIABLE = Target("keras.src.backend:Variable")
FLATTEN_LAYERS = Target("keras:Model._flatten_layers", parameters="self")
SET_MONITOR_OP = Target("keras:callbacks.EarlyStopping._set_monitor_op", parameters="self")
_ARRAYS = "keras.src.trainers.data_adapters.array_data_adapter:ArrayDataAdapter"
DATASET_OF_ARRAYS = Target(f"{_ARRAYS}.get_tf_dataset", parameters="self")
SHUFFLE_SETTING = Target(f"{_ARRAYS}._shuffle", on_instances=True)

FOR_LOOPS = (VARIABLE, FLATTEN_LAYERS)
FOR_CHECKPOINTS = (GET_GLOBAL, GLOBAL_SEEDS, SET_MONITOR_OP)
FOR_REPLICAS = (
    Target("keras:Model._compute_loss", parameters="self x y y_pred sample_weight training"),
    Target("keras:Model._aggregate_additional_loss", parameters="self loss", since=(3, 8)),
    *(
        Target(place, on_instances=True)
        for place in (
            *(f"keras:Model.{name}" for name in ("_call_has_training_arg", "_losses", "_seed_generators")),
            *(f"keras:Model.{name}" for name in ("_compile_loss", "_compile_metrics", "_loss_tracker")),
            "keras:optimizers.Optimizer._learning_rate",
            "keras:metrics.MeanMetricWrapper._fn",
            "keras:metrics.MeanMetricWrapper._fn_kwargs",
            "keras.src.backend:Variable._value",
            "keras.src.trainers.compile_utils:CompileMetrics._flat_metrics",
            "keras.src.trainers.compile_utils:CompileMetrics._flat_weighted_metrics",
        )
    ),
    Target("keras.src.trainers.compile_utils:CompileLoss._flat_losses", on_instances=True, since=(3, 7)),
)


def is_validation(evaluate: Callable[..., object]) -> bool:
    """Whether this call of `evaluate`, with its arguments bound, is the one that `fit` makes after an epoch."""
    return bool(getattr(evaluate, "keywords", {}).get("_use_cached_eval_dataset"))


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
    def __init__(self, model: Model) -> None:
        self.model = model
        self.keras = sys.modules["keras"]
        self.variable_type = VARIABLE.get()
        self._private: Any = model
        self._release = release_of(self.keras.__version__)

    def storage(self, variable: Any) -> Storage:
        storage: Storage = variable._value
        return storage

    def redirect(self, variable: Any, storage: Storage) -> None:
        variable._value = storage

    def forward(self, x: Nest, training: bool) -> Nest:
        return self._private(x, training=training) if self._private._call_has_training_arg else self._private(x)

    def compute_loss(self, x: Nest, y: Nest, y_pred: Nest, sample_weight: Nest, training: bool) -> Any:
        return self._private._compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=sample_weight, training=training)

    def track_loss(self, loss: Tensor, rows: Tensor | int) -> None:
        self._private._loss_tracker.update_state(loss, sample_weight=rows)

    def mask_of(self, output: Tensor) -> Tensor | None:
        return getattr(output, "_keras_mask", None)

    def logits_of(self, output: Tensor) -> Tensor | None:
        return getattr(output, "_keras_logits", None)

    def annotate(self, output: Any, mask: Tensor | None, logits: Tensor | None) -> None:
        if mask is not None:
            output._keras_mask = mask
        if logits is not None:
            output._keras_logits = logits

    def added_loss(self) -> Any:
        if self._release >= (3, 8):
            return sum(map(self._private._aggregate_additional_loss, self._private.losses))
        ops = self.keras.ops
        return sum(ops.sum(ops.cast(loss, self.keras.config.floatx())) for loss in self._private.losses)

    def traces_with_dataset_shapes(self) -> bool:
        return self._release < (3, 16) or self.model.steps_per_execution > 1

    def layers(self) -> Any:
        return self._private._flatten_layers()

    def is_built_in(self, thing: object) -> bool:
        return str(getattr(thing, "__module__", "")).startswith("keras.src.")

    def adds_loss(self, layer: Any) -> bool:
        return bool(layer._losses)

    def draws_random_numbers(self, layer: Any) -> bool:
        return bool(layer._seed_generators)

    def declares_aggregation(self, weight: Variable) -> bool:
        # Up to 3.7 the default is "mean", which cannot be told from a "mean" that was asked for.
        return weight.aggregation != ("none" if self._release >= (3, 8) else "mean")

    def learning_rate_of(self, optimizer: Any) -> object:
        return optimizer._learning_rate

    def loss_tracker(self) -> Any:
        return self._private._loss_tracker

    def compiled_losses(self) -> list[Computation]:
        compiled = self._private._compile_loss
        if compiled is None:
            return []
        losses = [each.loss for each in compiled._flat_losses] if self._release >= (3, 7) else compiled.flat_losses
        return [
            Computation(loss, getattr(loss, "fn", None), getattr(loss, "_fn_kwargs", {})) for loss in losses if loss
        ]

    def compiled_metrics(self) -> list[Computation]:
        compiled = self._private._compile_metrics
        groups = compiled._flat_metrics + compiled._flat_weighted_metrics if compiled else []
        metrics = [metric for group in groups if group for metric in group.metrics]
        return [Computation(each, getattr(each, "_fn", None), getattr(each, "_fn_kwargs", {})) for each in metrics]

    def metrics_fed_by_compile(self) -> list[Metric]:
        loss = self._private._compile_loss
        return [self._private._compile_metrics, *(loss.metrics if loss else [])]

    def known_differences(self) -> Iterator[str]:
        if self._release < (3, 7) and self.model.steps_per_execution > 1:
            yield "it has steps_per_execution, and Keras before 3.7 may drop the last steps of an epoch"
        for layer in self.layers() if self._release < (3, 14) else ():
            if layer.activity_regularizer is not None:
                yield f"the layer {layer.name} has an activity regularizer, which Keras before 3.14 sums over the batch"

    def global_seed_state(self, create: bool) -> Variable | None:
        generator = GLOBAL_SEEDS.get()() if create else GET_GLOBAL.get()("global_seed_generator")
        return None if generator is None else generator.state

    def set_up_monitoring(self, callback: Any) -> None:
        callback._set_monitor_op()
