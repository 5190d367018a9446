"""Each further replica's copy of the variables, and keeping the copies up to date.

The first replica uses the script's own variables, which stay ordinary. So whatever holds one sees it train, and there
is nothing to copy back when the call ends, however it ends.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence

import tensorflow as tf

from tflaunch.inside.compat import graphs
from tflaunch.inside.compat.protocols import Storage, Tensor
from tflaunch.inside.job import Job

READS = ("ReadVariableOp", "ResourceGather", "VariableShape")


class Mirrors:
    """A job has one. Variables are known by the id of their handle, and their copies live as long as they do."""

    def __init__(self) -> None:
        # Two threads that exchange gradients on the same devices can wait for each other for ever.
        self.in_use = threading.RLock()
        self._copies: dict[int, list[Storage]] = {}
        self._changed: set[int] = set()
        self._watchers = 0
        self._stepping_thread: int | None = None

    def add(self, variables: Iterable[Storage], devices: Sequence[str]) -> None:
        for variable in variables:
            if (key := id(variable.handle)) not in self._copies:
                # What TensorFlow or the script keeps on the host stays there.
                is_on_replica = device_of(variable.device) == device_of(devices[0])
                self._copies[key] = [
                    copy_on(each if is_on_replica else variable.device, variable) for each in devices[1:]
                ]
                self._changed.add(key)
                weakref.finalize(variable, self._copies.pop, key, None).atexit = False

    def copies_of(self, variable: Storage) -> list[Storage]:
        """The variable on each of this process's replicas, starting with the variable itself."""
        return [variable, *self._copies[id(variable.handle)]]

    def handle_on(self, local_replica: int, tensor: Tensor) -> Tensor | None:
        """If this is a mirrored variable's handle, the handle of a further replica's copy."""
        copies = self._copies.get(id(tensor)) if local_replica else None
        return copies[local_replica - 1].handle if copies else None

    def changed(self, keys: dict[int, int]) -> list[int]:
        """The values in `keys` for the variables that something other than a replicated step has written."""
        return sorted(keys[key] for key in self._changed.copy() if key in keys)

    def refresh(self, variables: Iterable[Storage]) -> None:
        """Copy these variables' values to the other replicas."""
        with self.stepping():
            for variable in variables:
                self._changed.discard(id(variable.handle))
                for copy in self._copies.get(id(variable.handle), ()):
                    with tf.device(copy.device):
                        copy.assign(variable.read_value(), read_value=False)

    def assume_changed(self) -> None:
        self._changed.update(self._copies)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Within this, any operation of this thread that may write a variable is noticed, however it holds it."""
        if not self._watchers:
            self.assume_changed()
            graphs.ADD_LISTENER.get()(self._note_operation)
        self._watchers += 1
        try:
            yield
        finally:
            self._watchers -= 1
            if not self._watchers:
                graphs.REMOVE_LISTENER.get()(self._note_operation)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Within this, the thread keeps the copies equal by itself."""
        before, self._stepping_thread = self._stepping_thread, threading.get_ident()
        try:
            yield
        finally:
            self._stepping_thread = before

    def note_write(self, inputs: Iterable[object]) -> None:
        if self._watchers and self._stepping_thread != threading.get_ident() and tf.executing_eagerly():
            self._changed.update(key for key in map(id, inputs) if key in self._copies)

    def _note_operation(self, kind: str, inputs: Iterable[object], *_: object, **__: object) -> None:
        if kind not in READS:
            self.note_write(inputs)


def note_assignment(job: Job, assign: Callable[[Storage, object], object], variable: Storage, value: object) -> object:
    """For other threads, such as the one that runs the input's generator."""
    result = assign(variable, value)
    job.state(Mirrors).note_write([variable.handle])
    return result


def device_of(name: str) -> tuple[str | None, int | None]:
    spec = tf.DeviceSpec.from_string(name)
    return spec.device_type, spec.device_index


def copy_on(device: str, variable: Storage) -> Storage:
    with tf.device(device):
        copy: Storage = tf.Variable(variable.read_value(), trainable=variable.trainable)
    return copy
