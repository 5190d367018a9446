"""The features that each Keras gets, and the patches that they need in it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence

from tflaunch import releases
from tflaunch.inside.cluster import saving
from tflaunch.inside.compat import graphs, keras2, keras3
from tflaunch.inside.compat import tensorflow as compat
from tflaunch.inside.compat.model import Mode, ModelAdapter
from tflaunch.inside.compat.protocols import Model
from tflaunch.inside.compat.target import Target
from tflaunch.inside.compat.trainer import Trainer
from tflaunch.inside.loops import intercept, on_host
from tflaunch.inside.patches import Feature, Patch
from tflaunch.inside.replicas import adjustments, batch_norm, metrics, mirrors, whole_batch
from tflaunch.inside.runtime import shuffles
from tflaunch.protocol.handoff import Handoff

_TENSORFLOW_ON_REPLICAS = (
    Patch(compat.TAPE_GRADIENT, adjustments.tape_gradient),
    Patch(graphs.OPERATION_SEED, adjustments.operation_seed),
    Patch(graphs.GENERATOR_KEY, adjustments.generator_key),
    Patch(graphs.PAD_RAGGED, adjustments.pad_ragged),
    *(Patch(target, mirrors.note_assignment) for target in graphs.ASSIGNMENTS),
)


class Library:
    """One Keras. `for_loops` are the names that every feature uses."""

    def __init__(
        self,
        trainer: Trainer,
        adapt: Callable[[Model], ModelAdapter],
        for_loops: Sequence[Target],
        on_replicas: Sequence[Patch],
        for_replicas: Sequence[Target],
        for_checkpoints: Sequence[Target],
        cannot_resume: Callable[[], str | None],
        for_workers: Sequence[Feature],
        on_arrays: Sequence[Target],
    ) -> None:
        self.adapt = adapt
        self.for_workers = for_workers
        by_mode, uses = intercept.loop_patches(trainer, self), (*for_loops, compat.DEFAULT_STRATEGY)
        loops = (*by_mode.values(), *intercept.step_patches(trainer, self))
        self.arrays_on_host = Feature(
            "keeping arrays and predictions in host memory",
            lambda plan: plan.uuids,
            (by_mode[Mode.PREDICT], *(Patch(target, on_host.run_there) for target in on_arrays)),
            uses,
            required=lambda plan: False,
        )
        self.distribution = Feature(
            "the strategy for `fit`",
            lambda plan: plan.strategy != "none" or plan.wants_pieces(),
            (*loops, *on_replicas, Patch(trainer.new_metric, metrics.note_new), *_TENSORFLOW_ON_REPLICAS),
            (*uses, *graphs.FOR_REPLICAS, *for_replicas),
            required=Handoff.needs_its_strategy,
        )
        self.checkpoints = Feature(
            "checkpoint.dir",
            lambda plan: plan.checkpoint_dir,
            loops,
            (*uses, *for_checkpoints, *compat.FOR_RANDOM_STATE),
            check=cannot_resume,
        )
        self.trace = Feature("--trace of `fit`'s steps", lambda plan: plan.trace_dir, loops, uses, lambda plan: False)


def _too_old() -> str | None:
    older = releases.release_of(sys.modules["keras"].__version__) < releases.KERAS.oldest
    return "this Keras is too old to resume exactly" if older else None


KERAS_3 = Library(
    keras3.TRAINER,
    keras3.Keras3Model,
    keras3.FOR_LOOPS,
    on_replicas=(
        *(Patch(target, adjustments.scale_loss) for target in keras3.LOSS_SCALING),
        *(Patch(target, adjustments.apply) for target in keras3.UPDATES),
        Patch(keras3.APPLY_MASK, whole_batch.apply_mask),
        Patch(keras3.ADD_LOSS, adjustments.add_loss),
        Patch(keras3.BATCH_STATISTICS, batch_norm.statistics),
        Patch(keras3.NEXT_SEED, adjustments.next_seed),
    ),
    for_replicas=keras3.FOR_REPLICAS,
    for_checkpoints=keras3.FOR_CHECKPOINTS,
    cannot_resume=_too_old,
    for_workers=(saving.atomic_saves(keras3.SAVING), shuffles.ARRAYS),
    on_arrays=(keras3.DATASET_OF_ARRAYS, keras3.JOIN_PREDICTIONS),
)


@functools.lru_cache(maxsize=None)
def keras_2(package: str) -> Library:
    names = keras2.names(package)
    return Library(
        names.trainer,
        functools.partial(keras2.Keras2Model, package),
        names.for_loops,
        on_replicas=(
            *(Patch(target, adjustments.apply_gradients) for target in names.updates),
            Patch(names.add_loss, adjustments.add_loss),
            Patch(names.batch_statistics, batch_norm.statistics),
            Patch(names.moving_average, batch_norm.moving_average),
            Patch(names.loss, adjustments.as_on_one_device),
            Patch(names.compiled_loss, functools.partial(whole_batch.compiled, True)),
            Patch(names.compiled_metrics, functools.partial(whole_batch.compiled, False)),
        ),
        for_replicas=names.for_replicas,
        for_checkpoints=(),
        cannot_resume=lambda: None,
        for_workers=(saving.atomic_saves(names.saving), shuffles.keras2_arrays(names.dataset_of_arrays)),
        on_arrays=(names.dataset_of_arrays, names.join_predictions),
    )
