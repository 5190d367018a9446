"""Where tflaunch meets Keras's trainer. These patches do nothing outside `fit`, `evaluate` and `predict`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol, cast

from tflaunch.inside.compat.model import Mode, ModelAdapter
from tflaunch.inside.compat.protocols import CallbackList, DatasetIterator, Model, Nest
from tflaunch.inside.compat.trainer import Trainer, is_validation
from tflaunch.inside.imports import hide_own_frames
from tflaunch.inside.job import Job, ScriptStrategy
from tflaunch.inside.loops.calls import Call
from tflaunch.inside.loops.fit import FitCall, ValidationCall
from tflaunch.inside.microbatches import Microbatches
from tflaunch.inside.patches import Feature, Patch, is_applied
from tflaunch.inside.replicas import inference, strategy
from tflaunch.inside.replicas.distribution import Distribution
from tflaunch.inside.replicas.group import Group
from tflaunch.inside.replicas.step_function import StepFunction
from tflaunch.inside.resume.replay import Resumer


class Keras(Protocol):
    adapt: Callable[[Model], ModelAdapter]
    distribution: Feature
    checkpoints: Feature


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
        found = getattr(plain := vars(self).get("plain"), name)
        # TensorBoard takes this to mean that there is a graph, and the replicas have run in that function's place.
        if name == "function_spec" and self._thread.call and not cast(Any, plain).experimental_get_tracing_count():
            raise AttributeError(name)
        return found


@contextlib.contextmanager
def _in_call(job: Job, call: Call | None) -> Iterator[None]:
    thread = job.state(_Thread)
    outer, thread.call = thread.call, call
    try:
        yield
    finally:
        thread.call = outer


def _loop(keras: Keras, mode: Mode, job: Job, loop: Callable[..., Nest], model: Model) -> Nest:
    adapter, outer = keras.adapt(model), job.state(_Thread).call
    left_alone = adapter.has_own_strategy() or job.strategies.script is ScriptStrategy.JOINED_CLUSTER
    is_distributed = is_applied(job, keras.distribution) and not left_alone
    call = Call(job, adapter, mode)
    if mode is not Mode.PREDICT and not adapter.is_compiled():
        pass  # Keras has the better error.
    elif mode is Mode.TRAIN:
        call = _fit_call(keras, job, adapter, loop, is_distributed)
    elif isinstance(outer, FitCall) and outer.adapter.model is model and is_validation(loop):
        call = ValidationCall(outer)
    elif is_distributed:
        call.distribution = inference.distribution_for(job, adapter, mode, getattr(loop, "keywords", {}))
    with contextlib.ExitStack() as stack:
        stack.enter_context(_in_call(job, call))
        if mode is Mode.PREDICT and (call.distribution or (job.plan.uuids and not left_alone)):
            stack.enter_context(_intercepted_predictions(job, adapter))
        return call.run(functools.partial(loop, model))


def _fit_call(keras: Keras, job: Job, adapter: ModelAdapter, fit: Callable[..., Nest], is_distributed: bool) -> FitCall:
    planned = strategy.planned(job) if is_distributed else None
    if job.plan.wants_pieces() and not is_distributed:
        job.state(Microbatches).refuse(job, "the model is under a strategy's scope")
    elif job.plan.wants_pieces() and not (planned and planned.num_replicas_in_sync > 1):
        planned = strategy.by_copies(job, tuple(strategy.local_devices()[:1]))
    distribution = Distribution(adapter, Mode.TRAIN, Group(job, planned, job.peers is not None)) if planned else None
    call = FitCall(job, adapter, distribution)
    if is_applied(job, keras.checkpoints):
        arguments = {name: each.default for name, each in inspect.signature(fit).parameters.items()}
        call.resumer = Resumer.for_fit(job, adapter, arguments, call.shared_by_workers)
    return call


def _single_batch(keras: Keras, job: Job, run: Callable[[Model], Nest], model: Model) -> Nest:
    """A callback's train_on_batch or the like is not a step of the loop, and other workers may not be making it."""
    if not job.state(_Thread).call:
        return run(model)
    with _in_call(job, Call(job, keras.adapt(model), Mode.PREDICT)):
        return run(model)


def _make_function(keras: Keras, mode: Mode, job: Job, make: Callable[[Model], object], model: Model) -> object:
    name = f"{mode.value}_function"
    before, returned = getattr(model, name), make(model)
    # One that was there already is tflaunch's, or the script's own.
    if (plain := getattr(model, name)) is before:
        return returned
    setattr(model, name, _InterceptedFunction(job, keras.adapt(model), mode, plain))
    return returned and getattr(model, name)


@contextlib.contextmanager
def _intercepted_predictions(job: Job, adapter: ModelAdapter) -> Iterator[None]:
    """Only for the length of the call, as scripts export `predict_function`, which must be a tf.function."""
    attributes = vars(adapter.model)
    existing = attributes.get("predict_function")
    is_keras_own = existing is None or hasattr(existing, "python_function")
    if not is_keras_own or adapter.overrides("make_predict_function"):
        yield
        return
    adapter.model.make_predict_function()
    plain: Any = attributes["predict_function"]
    if isinstance(plain, _InterceptedFunction):  # Another thread is predicting.
        yield
        return
    ours = vars(plain).setdefault("tflaunch", _InterceptedFunction(job, adapter, Mode.PREDICT, plain))
    attributes["predict_function"] = ours
    try:
        yield
    finally:
        if attributes["predict_function"] is ours:
            attributes["predict_function"] = plain


def _callback_event(event: str, job: Job, deliver: Callable[..., None], callbacks: CallbackList, first: object) -> None:
    call = job.state(_Thread).call
    if isinstance(call, FitCall) and call.callbacks is None and event == "on_train_begin":
        call.callbacks = callbacks
    if isinstance(call, FitCall) and call.callbacks is callbacks:
        getattr(call, event)(lambda: deliver(callbacks, first), first)
    else:
        deliver(callbacks, first)


def loop_patches(trainer: Trainer, keras: Keras) -> dict[Mode, Patch]:
    return {mode: Patch(target, functools.partial(_loop, keras, mode)) for mode, target in trainer.loops.items()}


def step_patches(trainer: Trainer, keras: Keras) -> tuple[Patch, ...]:
    return (
        *(Patch(target, functools.partial(_single_batch, keras)) for target in trainer.single_batches),
        *(
            Patch(target, functools.partial(_make_function, keras, mode))
            for mode, target in trainer.make_function.items()
        ),
        *(
            Patch(target, functools.partial(_callback_event, event))
            for event, target in trainer.callback_events.items()
        ),
    )
