"""A variable, attribute or item of the script's: whether it has changed, a copy of it, and putting that back."""

from __future__ import annotations

import collections
import copy
import types
import zlib
from typing import Any

import numpy as np
import tensorflow as tf

from tflaunch.inside import snapshot
from tflaunch.inside.resume import clocks
from tflaunch.inside.resume.digest import GENERATORS, random_state_of, set_random_state

# Of anything larger, evenly spread samples are compared: it is mostly data, and training waits.
COMPARED_BYTES = 1 << 24
# What one item of a container, and one sampled element of an array, count as.
ITEM_BYTES = 1 << 10
FEWEST_SAMPLES = 8
MISSING = object()
_CONTAINERS = (list, dict, set, collections.deque)


class Holder:
    """A dict, a closure's cell, or an object with attributes. `label` is what messages call it.

    A graph may have been traced with what one that `is_traced` held earlier, so its values are not put back.
    """

    def __init__(self, thing: Any, label: str = "", *, is_traced: bool = False) -> None:
        self.thing = thing
        self.label = label
        self.is_traced = is_traced
        # The names that count. None means all, also those that come later.
        self.names: list[Any] | None = None

    def items(self) -> dict[Any, Any]:
        held = self._all()
        return dict(held) if self.names is None else {name: held[name] for name in self.names if name in held}

    def label_of(self, name: object) -> str:
        if isinstance(self.thing, (dict, types.CellType)):
            return self.label or str(name)
        return f"{self.label}.{str(name).lstrip('_') if self.is_traced else name}".lstrip(".")

    def set(self, name: Any, value: object) -> None:
        if isinstance(self.thing, dict):
            self.thing.pop(name, None) if value is MISSING else self.thing.__setitem__(name, value)
        elif isinstance(self.thing, types.CellType):
            self.thing.cell_contents = value
        else:
            delattr(self.thing, name) if value is MISSING else setattr(self.thing, name, value)

    def _all(self) -> Any:
        if isinstance(self.thing, types.CellType):
            return {} if self.thing == types.CellType() else {self.label: self.thing.cell_contents}
        if isinstance(self.thing, dict):
            return self.thing
        members = (pair for kind in type(self.thing).__mro__ for pair in vars(kind).items())
        slots = [name for name, each in members if isinstance(each, types.MemberDescriptorType) and name[:2] != "__"]
        filled = {name: getattr(self.thing, name) for name in slots if hasattr(self.thing, name)}
        return {**getattr(self.thing, "__dict__", {}), **filled}


def fingerprint(value: Any, budget: int = COMPARED_BYTES, depth: int = 0) -> object:
    """Equal while the value is unchanged, and for plain data also between processes."""
    samples = max(FEWEST_SAMPLES, budget // ITEM_BYTES)
    if isinstance(value, np.memmap) and not value.flags.writeable:
        return Same(value)
    if isinstance(value, np.ndarray):
        part = value if value.nbytes <= budget else value.flat[:: value.size // samples + 1]
        if part.dtype.hasobject:
            return value.shape, fingerprint(part.ravel().tolist(), budget, depth + 1)
        return value.shape, zlib.crc32(part.tobytes())
    if isinstance(value, GENERATORS):
        return fingerprint(random_state_of(value))
    if not isinstance(value, (*_CONTAINERS, tuple)):
        return repr(value) if snapshot.is_plain(value) else Same(value)
    if depth >= snapshot.DEEPEST:
        return Same(value)
    # Copied in one go, as a thread that reads input may be filling it.
    items = list(value.items() if isinstance(value, dict) else value)[:: len(value) // samples + 1]
    return len(value), [fingerprint(item, budget // len(items), depth + 1) for item in items]


class Same:
    """Compares by identity, whatever the value's own `==` does."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


def kind_of(value: object) -> str | None:
    kinds = {"set": set, "deque": collections.deque, "tensor": tf.Tensor, "generator": GENERATORS}
    return next((name for name, kind in kinds.items() if isinstance(value, kind)), None)


def as_plain(value: Any, depth: int = 0) -> object:
    """A copy, as it is written while training goes on."""
    if isinstance(value, tf.Tensor) and hasattr(value, "numpy") and value.dtype not in (tf.resource, tf.variant):
        return value.numpy()
    if depth > snapshot.DEEPEST:
        return value
    if isinstance(value, dict):
        return {key: as_plain(item, depth + 1) for key, item in list(value.items())}
    if isinstance(value, list) or type(value) is tuple or (not depth and isinstance(value, (set, collections.deque))):
        return (tuple if isinstance(value, tuple) else list)(as_plain(item, depth + 1) for item in value)
    if not depth and isinstance(value, GENERATORS):
        return random_state_of(value)
    return value.copy() if isinstance(value, np.ndarray) else value


def revived(present: Any, value: Any, kind: str | None) -> object:
    """The saved `value` as it was. `present` is filled with it where possible, as the script may hold that too."""
    value = copy.deepcopy(value)
    if kind == "generator":
        if isinstance(present, GENERATORS):
            set_random_state(present, value)
    elif isinstance(present, (list, collections.deque)) and isinstance(value, list):
        present.clear()
        present.extend(value)
    elif (isinstance(present, dict) and isinstance(value, dict)) or (isinstance(present, set) and kind == "set"):
        present.clear()
        present.update(value)
    else:
        makers: dict[str | None, Any] = {"set": set, "deque": collections.deque, "tensor": tf.constant}
        return makers[kind](value) if kind else value
    return present


def saved_form(value: object, first: object) -> dict[str, Any] | None:
    """What `put_back` needs, or None if it is not plain data. `first` is what was in its place at the start."""
    if value is MISSING:
        return {}
    is_subclass = isinstance(value, dict) and type(value) not in (dict, type(first))
    is_new_generator = isinstance(value, GENERATORS) and type(value) is not type(first)
    if is_subclass or is_new_generator or not snapshot.is_plain(plain := as_plain(value)):
        return None
    return {"value": plain, "kind": kind_of(value), "in_place": value is first, "clock": clocks.is_reading(value)}


def put_back(holder: Holder, name: object, saved: dict[str, Any]) -> None:
    present = holder.items().get(name, MISSING)
    if not saved:
        if present is not MISSING:
            holder.set(name, MISSING)
    elif saved["in_place"] and isinstance(present, np.ndarray) and present.shape == saved["value"].shape:
        present[...] = saved["value"]
    elif not (saved["clock"] and clocks.is_reading(present)):
        is_replaced = not saved["in_place"] and isinstance(present, (*_CONTAINERS, *GENERATORS))
        value = revived(copy.copy(present) if is_replaced else present, saved["value"], saved["kind"])
        if value is not present:
            holder.set(name, value)
