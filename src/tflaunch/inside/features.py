"""Which features apply to a library that has just been imported, and in what order."""

from __future__ import annotations

import atexit
import sys
from types import ModuleType

from tflaunch import releases
from tflaunch.inside import patches
from tflaunch.inside.job import Job


def apply_to(job: Job, library: ModuleType) -> None:
    if library.__name__ == "tensorflow":
        _apply_to_tensorflow(job, library)
    elif "tensorflow" in sys.modules:
        # TensorFlow may be importing Keras right now, and its own features come first.
        job.imports.after("tensorflow", _apply_to_keras, job, library)
    else:
        _apply_to_keras(job, library)


def apply_to_nvml(job: Job, binding: str) -> None:
    from tflaunch.inside.compat.nvml import FIND_FUNCTION
    from tflaunch.inside.devices import nvml

    if problem := FIND_FUNCTION[binding].probe(called=False):
        job.notice(f"warning: {binding} numbers the machine's GPUs and not the job's, as {problem}")
    else:
        patches.apply(job, nvml.NUMBERING[binding])


def _apply_to_tensorflow(job: Job, tensorflow: ModuleType) -> None:
    from tflaunch.inside.cluster import joining, own_rows
    from tflaunch.inside.devices import context, presence
    from tflaunch.inside.loops import own_cluster
    from tflaunch.inside.replicas import idle, strategy
    from tflaunch.inside.resume import loops, stopping
    from tflaunch.inside.runtime import log_level, profiler, settings, shuffles
    from tflaunch.inside.watch import buffers, failures

    _mention_if_untested(job, "TensorFlow", tensorflow, releases.TENSORFLOW)
    joining.claim_membership(job)
    devices = (log_level.NO_GPU_ERROR, presence.GPU_CHECK, context.GROWTH, context.LIMITS, context.CPU_DEVICES)
    strategies = (idle.WARNINGS, joining.MEETING, strategy.MULTI_WORKER, own_cluster.WATCH, own_rows.SPLIT_INPUT)
    patches.apply(job, *devices, *strategies, profiler.PROFILE, shuffles.DATASETS)
    patches.apply(job, loops.UNSAVED_LOOPS, loops.DRAWS_AND_PASSES, buffers.NOTED)
    stopping.prepare(job)
    atexit.register(failures.explain_uncaught, job)
    settings.configure_tensorflow(job, tensorflow)
    strategy.enter_script_scope(job)


def _apply_to_keras(job: Job, keras: ModuleType, _: ModuleType | None = None) -> None:
    from tflaunch.inside.watch import failures, progress, stalls

    patches.apply(job, progress.of_training(keras.__name__))
    _apply_plan_to_keras(job, keras)
    input_wait = [progress.INPUT_WAIT] if "tensorflow" in sys.modules else []
    patches.apply(job, progress.of_every_fit(keras.__name__), *input_wait)
    patches.apply(job, stalls.of_fits(keras.__name__), failures.of_calls(keras.__name__))


def _apply_plan_to_keras(job: Job, keras: ModuleType) -> None:
    from tflaunch.inside.loops import unsupported
    from tflaunch.inside.runtime import settings
    from tflaunch.inside.watch import failures

    if releases.release_of(keras.__version__) < (3,):
        from tflaunch.inside.loops import libraries

        library = libraries.keras_2(keras.__name__)
        loops = (library.checkpoints, library.trace, library.distribution, library.arrays_on_host)
        patches.apply(job, settings.keras2_precision(keras.__name__), *loops, *library.for_workers)
        return
    _mention_if_untested(job, "Keras", keras, releases.KERAS)
    patches.apply(job, settings.KERAS3_PRECISION)
    if keras.config.backend() != "tensorflow":
        unsupported.note_other_backend(job, keras.config.backend())
        return
    from tflaunch.inside.loops import libraries

    # No check covers Keras's own distribution, which is what `scope: script` gives.
    is_tried = job.plan.scope != "script" and releases.release_of(keras.__version__) >= releases.KERAS.oldest
    library = libraries.KERAS_3
    distribution = (
        library.distribution if is_tried or releases.KERAS.covers(keras.__version__) else unsupported.UNTESTED_FIT
    )
    loops = (library.checkpoints, library.trace, distribution, library.arrays_on_host)
    patches.apply(job, *loops, *library.for_workers)
    patches.apply(job, unsupported.SUMMED_GRADIENTS, unsupported.CHANGE_OF_BACKEND, failures.WITHOUT_XLA)


def _mention_if_untested(job: Job, name: str, library: ModuleType, tested: releases.Tested) -> None:
    if not tested.covers(library.__version__) and not job.is_helper_process():
        job.notice(
            f"{name} {library.__version__} is outside the tested releases ({tested}), "
            "so each feature is checked before it is used",
            warning=False,
        )
