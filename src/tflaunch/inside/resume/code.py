"""What a piece of Python code reads and writes, as its bytecode shows."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import NamedTuple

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
    changed, stores = set(), set()
    for each in with_nested(code):
        mentioned.update(each.co_names, (value for value in each.co_consts if isinstance(value, str)))
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        for before, step, after in zip([steps[0], *steps], steps, [*steps[1:], steps[-1]]):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                read.append(step.argval)
            if step.opname == "STORE_ATTR":
                stores.add((last_name(before), step.argval))
            if step.opname in ("STORE_ATTR", "STORE_GLOBAL") or (
                step.opname == "STORE_DEREF" and step.argval in each.co_freevars
            ):
                changed.add(step.argval)
            elif (step.argval in MUTATORS and step.opname in ("LOAD_ATTR", "LOAD_METHOD")) or (
                after.opname in ITEM_WRITES and step.opname.startswith("LOAD") and after.arg != 1
            ):
                changed.add(last_name(before))
    return Usage(frozenset(mentioned), tuple(dict.fromkeys(read)), frozenset(changed), frozenset(stores))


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
