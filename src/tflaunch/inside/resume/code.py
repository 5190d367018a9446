"""What a piece of Python code reads and writes, as its bytecode shows."""

from __future__ import annotations

import collections
import dis
import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType, FunctionType
from typing import NamedTuple

import numpy as np

MUTATORS = ("append", "extend", "add", "update", "pop", "clear", "insert")
# After a container and a key, these write an item: `counts[key] = …` or `counts[key] += …`.
ITEM_WRITES = ("STORE_SUBSCR", "DUP_TOP_TWO", "COPY")
_NOT_THE_USERS = (sysconfig.get_paths()["stdlib"], "<frozen", str(Path(__file__).parents[2]) + "/")


class Usage(NamedTuple):
    # Every name and text constant.
    mentioned: frozenset[str]
    globals: tuple[str, ...]
    # Variables and attributes that it changes.
    changed: frozenset[str]
    # Each attribute that it sets, with the name before the dot.
    stores: frozenset[tuple[str, str]]


@functools.lru_cache(maxsize=4096)
def usage_of(code: CodeType) -> Usage:
    """Functions that the code defines count as part of it."""
    mentioned: set[str] = set()
    read: list[str] = []
    changed: set[str] = set()
    stores = set()
    for each in with_nested(code):
        mentioned.update(each.co_names, (value for value in each.co_consts if isinstance(value, str)))
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        changed |= changed_containers(steps)
        for before, step in zip([steps[0], *steps], steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                read.append(step.argval)
            if step.opname == "STORE_ATTR":
                stores.add((last_name(before), step.argval))
            if step.opname in ("STORE_ATTR", "STORE_GLOBAL") or (
                step.opname == "STORE_DEREF" and step.argval in each.co_freevars
            ):
                changed.add(step.argval)
    return Usage(frozenset(mentioned), tuple(dict.fromkeys(read)), frozenset(changed), frozenset(stores))


def changed_containers(steps: Sequence[dis.Instruction]) -> set[str]:
    """The names in `losses.append(…)`, `history["loss"].append(…)` and `counts[key] = …`."""
    changed = set()
    for at, (step, after) in enumerate(zip(steps[1:], steps[2:])):
        is_mutator = step.argval in MUTATORS and step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if is_mutator or (after.opname in ITEM_WRITES and step.opname.startswith("LOAD") and after.arg != 1):
            while steps[at].opname == "BINARY_SUBSCR":
                at -= 2
            changed.add(last_name(steps[at]))
    return changed


def is_data(value: object) -> bool:
    """Whether this is a number, an array or a container, as opposed to a module or an object with such a method."""
    return isinstance(value, (int, float, list, dict, set, collections.deque, np.ndarray, np.generic, type(None)))


def last_name(step: dis.Instruction) -> str:
    """Python 3.13 may load two variables in one instruction."""
    return str(step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval)


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def methods_of(kind: type) -> list[FunctionType]:
    """The Python functions that this class itself defines."""
    members = (getattr(member, "fget", None) or getattr(member, "__func__", member) for member in vars(kind).values())
    return [member for member in members if inspect.isfunction(member)]


def is_users_file(file: str | None) -> bool:
    return bool(file) and not ("-packages/" in str(file) or str(file).startswith(_NOT_THE_USERS))


def is_users(kind: type) -> bool:
    """Whether this class is the script's or its project's, as opposed to an installed library's."""
    module = sys.modules.get(kind.__module__)
    return kind.__module__ == "__main__" or is_users_file(getattr(module, "__file__", None))
