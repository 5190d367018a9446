"""Every private name of Keras 2 that tflaunch relies on. `package` is keras up to TensorFlow 2.15, then tf_keras."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tflaunch.inside.compat import graphs
from tflaunch.inside.compat.model import Computation, Mode, ModelAdapter
from tflaunch.inside.compat.protocols import DatasetIterator, Model, Nest, Storage, Tensor, Variable
from tflaunch.inside.compat.target import Target
from tflaunch.inside.compat.trainer import Trainer

_OLD_OPTIMIZERS = (
    "src.optimizers.legacy.optimizer_v2",
    "optimizers.legacy.optimizer_v2",
    "optimizers.optimizer_v2.optimizer_v2",
)
_NEW_OPTIMIZERS = ("src.optimizers.optimizer", "optimizers.optimizer_experimental.optimizer", "optimizers.optimizer")


def _private(package: str, place: str, parameters: str | None = None, **options: Any) -> Target:
    # Keras 2.13 moved its modules under src.
    return Target(*(f"{package}{src}.{place}" for src in (".src", "")), parameters=parameters, **options)


def policy_targets(package: str) -> tuple[Target, Target, Target]:
    """The function that gives the global dtype policy, the one that sets it, and where it is kept."""
    return (
        _private(package, "mixed_precision.policy:global_policy", ""),
        _private(package, "mixed_precision.policy:set_global_policy", "policy"),
        _private(package, "mixed_precision.policy:_global_policy"),
    )


def forget_global_seeds(package: str) -> None:
    """Undo `keras.utils.set_random_seed`."""
    _seed_generator(package).generator = None


def _seed_generator(package: str) -> Any:
    return _private(package, "backend:_SEED_GENERATOR").get()


class Names:
    def __init__(self, package: str) -> None:
        private = functools.partial(_private, package)
        self.trainer = Trainer(package)
        self.optimizer_types = (
            Target(*(f"{package}.{place}:OptimizerV2" for place in _OLD_OPTIMIZERS)),
            Target(*(f"{package}.{place}:Optimizer" for place in _NEW_OPTIMIZERS)),
            private("mixed_precision.loss_scale_optimizer:LossScaleOptimizer"),
            private("mixed_precision.loss_scale_optimizer:LossScaleOptimizerV3"),
        )
        self.updates = tuple(
            Target(*(f"{place}.apply_gradients" for place in kind.places), parameters="self grads_and_vars")
            for kind in self.optimizer_types
        )
        self.saving = (
            Target(f"{package}:models.save_model", parameters="model filepath"),
            Target(f"{package}:Model.save_weights", parameters="self filepath"),
        )
        self.dataset_of_arrays = private("engine.data_adapter:TensorLikeDataAdapter.__init__", "self")
        self.join_predictions = private("engine.training:potentially_ragged_concat", "tensors")
        self.loss = private("losses:Loss.__call__", "self")
        given = "self y_true y_pred sample_weight"
        self.compiled_loss = private("engine.compile_utils:LossesContainer.__call__", given)
        self.compiled_metrics = private("engine.compile_utils:MetricsContainer.update_state", given)
        self.add_loss = private("engine.base_layer:Layer.add_loss", "self losses")
        self.batch_statistics = private(
            "layers.normalization.batch_normalization:BatchNormalizationBase._moments", "self inputs"
        )
        self.moving_average = private(
            "layers.normalization.batch_normalization:BatchNormalizationBase._assign_moving_average",
            "self variable value",
        )
        self.for_loops = (
            private("engine.training:Model._flatten_layers", "self"),
            private("engine.training:Model._steps_per_execution", on_instances=True),
            private("engine.training:Model._is_compiled", on_instances=True),
            private("engine.training:Model._jit_compile", on_instances=True),
            *(private(f"engine.training:Model._{mode.value}_counter", on_instances=True) for mode in Mode),
            *(graphs.AUTOGRAPH_STATE, graphs.AUTOGRAPH_ENABLED, graphs.CONVERT),
            *self.optimizer_types,
        )
        self.for_replicas = (
            private("engine.base_layer:Layer._eager_losses"),
            private("engine.compile_utils:LossesContainer._losses", on_instances=True),
            private("engine.compile_utils:MetricsContainer._metrics_in_order", on_instances=True),
        )


names = functools.lru_cache(maxsize=None)(Names)


class Keras2Model(ModelAdapter):
    # Up to 2.10 a masked loss is a mean over all positions. After that, it is NaN if none counts.
    averages_masked_losses = False
    returns_short_execution = False

    def __init__(self, package: str, model: Model) -> None:
        self.model = model
        self.keras = sys.modules[package]
        self.variable_type = sys.modules["tensorflow"].Variable
        self.optimizer_types = tuple(target.get() for target in names(package).optimizer_types)
        self._private: Any = model
        self._unfused: list[dict[str, Any]] = []

    def step(self, mode: Mode) -> Callable[[Nest], Nest]:
        own = super().step(mode)

        def step(data: Nest) -> Nest:
            with graphs.autograph_enabled():
                logs = own(data)
            if mode is not Mode.PREDICT:  # TensorBoard numbers its steps by these counters.
                getattr(self.model, f"_{mode.value}_counter").assign_add(1)
            return logs

        return step

    def is_compiled(self) -> bool:
        return bool(self._private._is_compiled)

    def uses_xla(self) -> bool:
        return bool(self._private._jit_compile)

    def steps_per_execution(self) -> int:
        count = self._private._steps_per_execution
        return 1 if count is None else int(count.numpy())

    def traces_with_dataset_shapes(self) -> bool:
        return True

    def drops_last_steps(self) -> bool:
        return False

    def prepare(self, function: Any, iterator: DatasetIterator) -> None:
        function.get_concrete_function(iterator)  # The TensorBoard callback writes this trace.

    def build_for(self, batch: Nest) -> None:
        pass

    def added_losses(self) -> list[list[Tensor]]:
        return [layer._eager_losses for layer in self._private._flatten_layers()]

    def thread_state(self) -> Callable[[], None]:
        return lambda: None

    @contextlib.contextmanager
    def showing_batch_statistics(self) -> Iterator[None]:
        fused = [vars(layer) for layer in self.layers() if vars(layer).get("fused") and hasattr(layer, "moving_mean")]
        for attributes in fused:
            attributes["fused"] = False
        self._unfused = fused
        try:
            yield
        finally:
            self._unfused = []
            for attributes in fused:
                attributes["fused"] = True

    def corrects_moving_variance(self, layer: Any) -> bool:
        return any(each is vars(layer) for each in self._unfused) and layer._bessels_correction_test_only

    @contextlib.contextmanager
    def keeping_seeds(self) -> Iterator[None]:
        generators = (getattr(layer, "_random_generator", None) for layer in self.layers())
        own = [(generator, generator._seed) for generator in generators if generator is not None]
        shared = getattr(_seed_generator(self.keras.__name__), "generator", None)
        state = shared and shared.getstate()
        try:
            yield
        finally:
            for generator, seed in own:
                generator._seed = seed
            if shared:
                shared.setstate(state)

    def storage(self, variable: Any) -> Storage:
        storage: Storage = getattr(variable, "_variable", variable)  # Mixed precision wraps the variable.
        return storage

    def is_built_in(self, thing: object) -> bool:
        return str(getattr(thing, "__module__", "")).startswith(f"{self.keras.__name__}.")

    def draws_random_numbers(self, layer: Any) -> bool:
        return hasattr(layer, "_random_generator")

    def aggregation_of(self, weight: Any) -> str | None:
        return None if (name := weight.aggregation.name.lower()) == "none" else str(name)

    def variables_of(self, optimizer: Any) -> list[Variable]:
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        scale = getattr(optimizer, "_loss_scale", None)
        kept = [*getattr(inner, "_hyper", {}).values(), *getattr(scale, "_weights", {}).values()]
        kept += [getattr(inner, name, None) for name in ("_learning_rate", "_current_learning_rate")]
        return [*inner.variables(), *(each for each in kept if isinstance(each, self.variable_type))]

    def compiled_losses(self) -> list[Computation]:
        compiled = self._private.compiled_loss
        losses = sys.modules["tensorflow"].nest.flatten(compiled._losses) if compiled and compiled.built else []
        return [
            Computation(loss, getattr(loss, "fn", None), getattr(loss, "_fn_kwargs", {})) for loss in losses if loss
        ]

    def compiled_metrics(self) -> list[Computation]:
        metrics = self._private.compiled_metrics.metrics if self._private.compiled_metrics else []
        return [Computation(each, getattr(each, "_fn", None), getattr(each, "_fn_kwargs", {})) for each in metrics]

    def global_seed_state(self, create: bool) -> Variable | None:
        return None

    def set_up_monitoring(self, callback: Any) -> None:
        pass
