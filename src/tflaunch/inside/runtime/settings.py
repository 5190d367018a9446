"""TensorFlow's seeds, determinism and placement, and Keras's precision. The script's own calls come later, and win."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType

from tflaunch.inside.compat import keras2, keras3
from tflaunch.inside.compat import tensorflow as compat
from tflaunch.inside.job import Job
from tflaunch.inside.patches import Feature, Patch
from tflaunch.inside.runtime.seeds import FixedSeed
from tflaunch.protocol.errors import SpecError


def configure_tensorflow(job: Job, tf: ModuleType) -> None:
    if (seed := job.state(FixedSeed).value) is not None:
        tf.random.set_seed(seed)
    if job.plan.deterministic:
        tf.config.experimental.enable_op_determinism()
    if job.plan.soft_placement is not None:
        tf.config.set_soft_device_placement(job.plan.soft_placement)
    if job.plan.log_placement:
        tf.debugging.set_log_device_placement(True)


def _keras3_policy(job: Job, current_policy: Callable[[], object]) -> object:
    # As the default rather than a setting, it holds in every thread and outlives clear_session.
    if not keras3.has_dtype_policy():
        sys.modules["keras"].config.set_dtype_policy(job.plan.precision)
    return current_policy()


@functools.lru_cache(maxsize=None)
def keras2_precision(package: str) -> Feature:
    getter, setter, kept = keras2.policy_targets(package)

    def default_policy(job: Job, current_policy: Callable[[], object]) -> object:
        # Not set at the import: Keras 2 then looks for GPUs, which the script may still want to narrow.
        if kept.get() is None:
            if (
                job.plan.precision == "mixed_bfloat16"
                and job.visible_gpus
                and not compat.has_gpu_kernel("Conv2D", "bfloat16")
            ):
                cause = "this TensorFlow has no bfloat16 kernels for GPUs, so the model would run on the CPU"
                job.fail(SpecError(cause, "set `runtime.precision: mixed_float16`, or use TensorFlow 2.13 or later"))
            setter.get()(job.plan.precision)
        return current_policy()

    return Feature(
        "runtime.precision",
        lambda plan: plan.precision,
        (Patch(getter, default_policy),),
        (setter, kept, compat.KERNELS_OF),
    )


KERAS3_PRECISION = Feature(
    "runtime.precision",
    lambda plan: plan.precision,
    (Patch(keras3.DTYPE_POLICY, _keras3_policy),),
    (keras3.GET_GLOBAL,),
)
