"""Making sure that TensorFlow really has the job's GPUs, as it would otherwise use the CPU without a word."""

from __future__ import annotations

from collections.abc import Callable

from tflaunch.inside.compat import tensorflow as compat
from tflaunch.inside.compat.protocols import Context
from tflaunch.inside.job import Job
from tflaunch.inside.patches import Feature, Patch
from tflaunch.protocol import cuda
from tflaunch.protocol.errors import GpuUnavailable


def check_libraries(job: Job, site: str) -> None:
    if job.visible_gpus and (problem := cuda.library_problem(site)):
        _fail_or_fall_back(job, problem)


def _fail_or_fall_back(job: Job, problem: GpuUnavailable) -> None:
    if not job.plan.fallback_to_cpu:
        job.fail(problem)
    job.notice(f"warning: going on without the GPUs, as `fallback: cpu` allows: {problem.cause}", "fallback")


def _count_gpus(job: Job, list_devices: Callable[[Context], None], context: Context) -> None:
    list_devices(context)
    if job.tensorflow_gpus is not None:
        return
    gpus, wanted = compat.physical_gpus(context), job.visible_gpus
    if len(gpus) < len(wanted):
        problem = cuda.library_problem(cuda.tensorflow_site(), open_wheels=True) or cuda.start_problem()
        cause = f"TensorFlow sees {len(gpus)} of the job's {len(wanted)} GPU(s)"
        _fail_or_fall_back(
            job,
            GpuUnavailable(f"{cause}: {problem.cause}", problem.fix)
            if problem
            else GpuUnavailable(cause, "run `tflaunch doctor --deep`"),
        )
    # More than wanted: another library started CUDA before the script narrowed the list.
    job.tensorflow_gpus = (wanted if len(gpus) <= len(wanted) else job.plan.uuids)[: len(gpus)]


COUNT_GPUS = Patch(compat.LIST_PHYSICAL_DEVICES, _count_gpus)
GPU_CHECK = Feature(
    "the check that TensorFlow has the GPUs",
    lambda plan: plan.uuids,
    (COUNT_GPUS,),
    (compat.PHYSICAL_DEVICES,),
    required=lambda plan: False,
)
