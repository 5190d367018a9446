"""Counting the items that a loop takes from Python's own iterators, which do not tell their place."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from tflaunch.inside.resume.values.reach import Reach


class Counted:
    """`taken` leaves out the items that went to another of these, as moving that one on takes them again."""

    _thread = threading.local()

    def __init__(self, iterator: Iterator[Any]) -> None:
        self.iterator, self.taken, self.is_used = iterator, 0, False
        self.last: object = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # Keras asks whether its input is a generator.
        return type(self.iterator)

    def __iter__(self) -> Counted:
        return self

    def __next__(self) -> Any:
        is_nested = getattr(self._thread, "is_taking", False)
        self.taken += not is_nested
        self.is_used = self._thread.is_taking = True
        try:
            item = next(self.iterator)
        finally:
            self._thread.is_taking = is_nested
        self.last = self.last if is_nested else item
        return item

    def __getattr__(self, name: str) -> Any:
        return getattr(self.iterator, name)


def count_items(reach: Reach) -> None:
    """Until `stop_counting`, the script's names for each generator, `map`, `zip` and the like stand for a Counted."""
    counted: dict[int, Counted] = {}
    for place, value in reach.values().items():
        is_pythons = isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools")
        if is_pythons and type(value).__name__ != "count" and not hasattr(value, "__length_hint__"):
            with contextlib.suppress(AttributeError, TypeError):  # Its holder may be frozen.
                reach.holders[place.path].set(place.name, counted.setdefault(id(value), Counted(value)))


def stop_counting(reach: Reach) -> None:
    for place, value in reach.values().items():
        if isinstance(value, Counted):
            reach.holders[place.path].set(place.name, value.iterator)
