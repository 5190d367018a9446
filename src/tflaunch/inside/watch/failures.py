"""Saying which key of the spec an error of TensorFlow's comes from. The error and the status stay the script's."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable

from tflaunch.inside.compat import keras3
from tflaunch.inside.compat.trainer import Trainer
from tflaunch.inside.job import Job
from tflaunch.inside.patches import Feature, Patch
from tflaunch.inside.watch import out_of_memory

TURN_OFF = "set `runtime.deterministic: false`"
# How TensorFlow names the operation: run eagerly, and as a node of a graph.
OPERATION = re.compile(r"\[Op:(?!__)(\w+)\]|\{\{node ([^}\s]+)\}\}|Detected at node '?([^\s']+)")


def explanation(job: Job, error: BaseException) -> str | None:
    if out_of_memory.has_filled_a_gpu(error):
        return out_of_memory.explanation(out_of_memory.facts_of(job, error))
    tf = sys.modules.get("tensorflow")
    is_unimplemented = tf and isinstance(error, tf.errors.UnimplementedError)
    if not (job.plan.deterministic and is_unimplemented and re.search("(?i)determinis", str(error))):
        return None
    named = OPERATION.search(str(error))
    operation = next(filter(None, named.groups())) if named else "the operation above"
    return f"{operation} has no deterministic kernel on a GPU\n  fix: {TURN_OFF}; runs will then differ slightly"


def explain_uncaught(job: Job) -> None:
    """For `atexit`, so that it comes after the traceback, whichever hook has printed that."""
    error = getattr(sys, "last_value", None)
    # A library may have raised an error of its own from it.
    if error and (text := explanation(job, error) or (error.__cause__ and explanation(job, error.__cause__))):
        job.notice(text)


@functools.lru_cache(maxsize=None)
def of_calls(package: str) -> Feature:
    loops = Trainer(package).loops.values()
    return Feature(
        "saying what has filled the GPU's memory",
        lambda plan: plan.uuids,
        tuple(Patch(each, functools.partial(out_of_memory.note_call, str(each).rpartition(".")[2])) for each in loops),
        required=lambda plan: False,
    )


def _supports_jit(job: Job, supports: Callable[[object], bool], model: object) -> bool:
    if not (supported := supports(model)):
        job.notice(
            f"Keras does not compile the model with XLA while kernels are deterministic; for XLA's speed, {TURN_OFF}",
            warning=False,
        )
    return supported


WITHOUT_XLA = Feature(
    "the notice that Keras leaves XLA off",
    lambda plan: plan.deterministic,
    (Patch(keras3.SUPPORTS_JIT, _supports_jit),),
    required=lambda plan: False,
)
