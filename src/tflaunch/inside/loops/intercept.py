"""Where tflaunch meets Keras 3's trainer. These patches do nothing outside `fit`, `evaluate` and `predict`."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable

from tflaunch.inside.compat import keras3
from tflaunch.inside.compat import tensorflow as compat
from tflaunch.inside.compat.model import Mode, ModelAdapter
from tflaunch.inside.compat.protocols import CallbackList, DatasetIterator, Model, Nest
from tflaunch.inside.imports import hide_own_frames
from tflaunch.inside.job import Job, ScriptStrategy
from tflaunch.inside.loops.calls import Call
from tflaunch.inside.loops.fit import FitCall, ValidationCall
from tflaunch.inside.patches import Feature, Patch, is_applied
from tflaunch.inside.replicas import strategy, tracing
from tflaunch.inside.replicas.distribution import Distribution
from tflaunch.inside.replicas.step_function import StepFunction
from tflaunch.inside.resume.replay import Resumer
from tflaunch.protocol import releases


class _Thread(threading.local):
    call: Call | None = None


class _InterceptedFunction(StepFunction):
    """Hands each step to the call that this thread is in."""

    def __init__(self, job: Job, adapter: ModelAdapter, mode: Mode, plain: Callable[[object], Nest]) -> None:
        super().__init__(adapter, mode, plain)
        self._thread = job.state(_Thread)

    def __call__(self, iterator: DatasetIterator) -> Nest:
        try:
            return self._thread.call.step(self, iterator) if self._thread.call else self.plain(iterator)
        except BaseException as error:
            hide_own_frames(error)
            raise

    def __getattr__(self, name: str) -> object:
        # Where Keras's function is a tf.function, scripts and callbacks ask it for its graph.
        return getattr(vars(self).get("plain"), name)


def _loop(mode: Mode, job: Job, loop: Callable[..., Nest], model: Model) -> Nest:
    thread, adapter = job.state(_Thread), keras3.Keras3Model(model)
    outer = thread.call
    call: Call
    if mode is Mode.TRAIN and model.compiled:  # If it is not, Keras has the better error.
        call = _fit_call(job, adapter, loop, outer)
    elif isinstance(outer, FitCall) and outer.adapter.model is model and keras3.is_validation(loop):
        call = ValidationCall(outer)
    else:
        call = Call(job, adapter, mode, outer)
    thread.call = call
    try:
        return call.run(functools.partial(loop, model))
    finally:
        thread.call = outer


def _fit_call(job: Job, adapter: ModelAdapter, fit: Callable[..., Nest], outer: Call | None) -> FitCall:
    left_alone = adapter.has_own_strategy() or job.strategies.script is ScriptStrategy.JOINED_CLUSTER
    planned = strategy.planned(job) if is_applied(job, DISTRIBUTED_FIT) and not left_alone else None
    call = FitCall(job, adapter, outer, Distribution(job, adapter, planned) if planned else None)
    # A fit inside a callback is skipped with that callback on a resume, so it needs no checkpoint.
    if is_applied(job, CHECKPOINTS) and not (outer and outer.within_fit):
        arguments = {name: each.default for name, each in inspect.signature(fit).parameters.items()}
        call.resumer = Resumer.for_fit(job, adapter, arguments, call.shared_by_workers)
    return call


def _make_function(mode: Mode, job: Job, make: Callable[[Model], object], model: Model) -> object:
    name = f"{mode.value}_function"
    before, returned = getattr(model, name), make(model)
    # One that was there already is tflaunch's, or the script's own.
    if (plain := getattr(model, name)) is not before:
        setattr(model, name, _InterceptedFunction(job, keras3.Keras3Model(model), mode, plain))
    return returned


def _callback_event(event: str, job: Job, deliver: Callable[..., None], callbacks: CallbackList, first: object) -> None:
    call = job.state(_Thread).call
    if isinstance(call, FitCall) and call.callbacks is None and event == "on_train_begin":
        call.callbacks = callbacks
    if isinstance(call, FitCall) and call.callbacks is callbacks:
        getattr(call, event)(lambda: deliver(callbacks, first), first)
    else:
        deliver(callbacks, first)


def _too_old() -> str | None:
    older = releases.release_of(sys.modules["keras"].__version__) < releases.KERAS.oldest
    return "this Keras is too old to resume exactly" if older else None


_LOOPS = (
    *(Patch(target, functools.partial(_loop, mode)) for mode, target in keras3.LOOPS.items()),
    *(Patch(target, functools.partial(_make_function, mode)) for mode, target in keras3.MAKE_FUNCTION.items()),
    *(Patch(target, functools.partial(_callback_event, event)) for event, target in keras3.CALLBACK_EVENTS.items()),
)
_FOR_LOOPS = (*keras3.FOR_LOOPS, compat.DEFAULT_STRATEGY)
DISTRIBUTED_FIT = Feature(
    "the strategy for `fit`",
    lambda plan: plan.strategy != "none",
    (
        *_LOOPS,
        *(Patch(target, tracing.scale_loss) for target in keras3.LOSS_SCALING),
        Patch(keras3.NEXT_SEED, tracing.next_seed),
        Patch(compat.TAPE_GRADIENT, tracing.tape_gradient),
        Patch(compat.UPDATE_WITHOUT_STRATEGY, compat.update_mirror_directly),
    ),
    (*_FOR_LOOPS, *keras3.FOR_REPLICAS, *compat.FOR_REPLICAS),
    required=strategy.is_required,
)
CHECKPOINTS = Feature(
    "checkpoint.dir",
    lambda plan: plan.checkpoint_dir,
    _LOOPS,
    (*_FOR_LOOPS, *keras3.FOR_CHECKPOINTS, *compat.FOR_RANDOM_STATE),
    check=_too_old,
)
TRACED_FIT = Feature("--trace of `fit`'s steps", lambda plan: plan.trace_dir, _LOOPS, _FOR_LOOPS, lambda plan: False)
