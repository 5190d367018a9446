"""A model's variables on every replica, for the length of a `fit`.

The first replica uses the storage that the variable already has. So whatever holds that sees it train, and there is
nothing to copy back when the call ends, however it ends.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator

import tensorflow as tf

from tflaunch.inside.compat import tensorflow as compat
from tflaunch.inside.compat.model import ModelAdapter
from tflaunch.inside.compat.protocols import MirroredStorage, Strategy, Variable
from tflaunch.inside.job import Job


class _KeptMirrors:
    """By the id of the model's variable, and for as long as that lives: traced steps hold on to the copies."""

    def __init__(self) -> None:
        self.by_id: dict[int, MirroredStorage] = {}


class Mirrors:
    """Points a model's variables at mirrored storage, and back."""

    def __init__(self, job: Job, adapter: ModelAdapter, strategy: Strategy) -> None:
        self.adapter = adapter
        self.strategy = strategy
        self.devices: tuple[str, ...] = strategy.extended.worker_devices
        self._kept = job.state(_KeptMirrors).by_id
        self._attached: dict[int, tuple[Variable, MirroredStorage]] = {}

    def attach(self, variables: Iterable[Variable]) -> None:
        for variable in variables if len(self.devices) > 1 else ():
            if id(variable) not in self._attached:
                mirror = self._mirror_of(variable)
                self._attached[id(variable)] = variable, mirror
                self.adapter.redirect(variable, mirror)

    def detach(self) -> None:
        self._point_at(0)
        self._attached.clear()

    def refresh(self) -> None:
        """Copy the first replica's values to the others."""
        for _, mirror in self._attached.values():
            _copy_first(mirror)

    @contextlib.contextmanager
    def ordinary(self, replica: int = 0) -> Iterator[None]:
        """Within this, the model's variables are ordinary ones: those of this replica."""
        before = [(variable, self.adapter.storage(variable)) for variable, _ in self._attached.values()]
        self._point_at(replica)
        try:
            yield
        finally:
            for variable, storage in before:
                self.adapter.redirect(variable, storage)

    def _point_at(self, replica: int) -> None:
        for variable, mirror in self._attached.values():
            self.adapter.redirect(variable, mirror.values[replica])

    def _mirror_of(self, variable: Variable) -> MirroredStorage:
        original, mirror = self.adapter.storage(variable), self._kept.get(id(variable))
        if mirror is not None and mirror.values[0] is original:
            _copy_first(mirror)
            return mirror
        copies = []
        for device in self.devices[1:]:
            with tf.device(device):
                copies.append(tf.Variable(original.read_value(), trainable=original.trainable, name=variable.name))
        mirror = self._kept[id(variable)] = compat.mirror(self.strategy, original, copies)
        weakref.finalize(variable, self._kept.pop, id(variable), None).atexit = False
        return mirror


def _copy_first(mirror: MirroredStorage) -> None:
    value = mirror.values[0].read_value()
    for copy in mirror.values[1:]:
        with tf.device(copy.device):
            copy.assign(value, read_value=False)
