"""What a piece of Python code reads and writes, as its bytecode shows."""

from __future__ import annotations

import collections
import dis
import functools
import inspect
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import NamedTuple

import numpy as np

MUTATORS = ("append", "extend", "add", "update", "pop", "clear", "insert")
VARIABLE_LOADS = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")
ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
# These come before the store of `a.b += …` and `a[b] += …`.
_REORDERINGS = ("SWAP", "ROT_TWO", "ROT_THREE")
_WHOLE_VIEWS = frozenset((*dir(dict), "__dict__"))


class Usage(NamedTuple):
    # Every name and text constant.
    mentioned: frozenset[str]
    globals: tuple[str, ...]
    # The variables that it changes, other than by assigning to its own.
    changed: frozenset[str]
    # Each attribute that it sets, with the name before the dot.
    stores: frozenset[tuple[str, str]]
    # The same for attributes whose items it changes.
    mutated: frozenset[tuple[str, str]]
    # The variables, attributes and keys that it uses in another way than `options.rate` or `options["rate"]`.
    used_whole: frozenset[str]
    parameters: frozenset[str] = frozenset()
    # The variables that it takes from an enclosing function.
    cells: tuple[str, ...] = ()


@functools.lru_cache(maxsize=4096)
def usage_of(code: CodeType) -> Usage:
    """Functions that the code defines count as part of it."""
    codes = list(with_nested(code))
    usage = usage_in([step for each in codes for step in dis.get_instructions(each)])
    cells = (
        step.argval
        for each in codes
        for step in dis.get_instructions(each)
        if step.opname == "STORE_DEREF" and step.argval in each.co_freevars
    )
    parameters = frozenset(parameters_of(code))
    return usage._replace(changed=usage.changed.union(cells), parameters=parameters, cells=code.co_freevars)


def usage_in(instructions: Sequence[dis.Instruction]) -> Usage:
    steps = [step for step in instructions if step.opname != "EXTENDED_ARG"]
    named = (step.argval for step in steps if step.opcode in dis.hasname or _is_text(step))
    containers = list(_changed_containers(steps))
    variables = (name for owner, name in containers if owner is None)
    return Usage(
        mentioned=frozenset(named),
        globals=tuple(dict.fromkeys(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))),
        changed=frozenset((*variables, *(step.argval for step in steps if step.opname == "STORE_GLOBAL"))),
        stores=frozenset(_stores(steps)),
        mutated=frozenset((owner, name) for owner, name in containers if owner is not None),
        used_whole=frozenset(_used_whole(steps)),
    )


def parameters_of(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def changed_containers(steps: Sequence[dis.Instruction]) -> set[str]:
    """The names in `losses.append(…)`, `history["loss"].append(…)` and `counts[key] = …`."""
    return {name for _, name in _changed_containers(steps)}


def _changed_containers(steps: Sequence[dis.Instruction]) -> Iterator[tuple[str | None, str]]:
    """Each with the name before the dot, if it is an attribute."""
    for at, (before, step) in enumerate(zip(steps, steps[1:])):
        if step.opname in ATTRIBUTE_LOADS and step.argval in MUTATORS:
            end, name = at, last_name(before)
        elif step.opname == "DUP_TOP_TWO" or (step.opname == "STORE_SUBSCR" and before.opname not in _REORDERINGS):
            end, name = _below(steps, at)
        elif (before.opname, before.arg) == (step.opname, step.arg) == ("COPY", 2):
            end, name = _below(steps, at - 1)
        else:
            continue
        while steps[end].opname == "BINARY_SUBSCR":
            end, name = _below(steps, end - 1)
        yield last_name(steps[end - 1]) if steps[end].opname == "LOAD_ATTR" else None, name


def _below(steps: Sequence[dis.Instruction], end: int) -> tuple[int, str]:
    """The place and name of the container, given the place of its key's last instruction."""
    depth = 0
    for at in range(end, 0, -1):
        depth += dis.stack_effect(steps[at].opcode, steps[at].arg)
        if depth > 1 and isinstance(steps[at].argval, tuple):
            return at, steps[at].argval[0]
        if depth > 0:
            return at - 1, last_name(steps[at - 1])
    return 0, ""


def _stores(steps: Sequence[dis.Instruction]) -> Iterator[tuple[str, str]]:
    for at, (before, step) in enumerate(zip(steps, steps[1:])):
        if step.opname == "STORE_ATTR" and before.opname not in _REORDERINGS:
            yield last_name(before), step.argval
        elif step.opname == "STORE_ATTR":
            loads = (each for each in range(at, 1, -1) if _is_copy(steps[each - 1]))
            load = next((each for each in loads if steps[each].argval == step.argval), None)
            yield last_name(steps[load - 2]) if load else "", step.argval


def _used_whole(steps: Sequence[dis.Instruction]) -> Iterator[str]:
    for before, step, after, last in zip([*steps[:1], *steps], steps, steps[1:], [*steps[2:], *steps[-1:]]):
        if step.opname.startswith((*VARIABLE_LOADS, *ATTRIBUTE_LOADS)):
            name = last_name(step)
        elif step.opname == "BINARY_SUBSCR" and _is_text(before):
            name = before.argval
        else:
            continue
        takes_attribute = after.opname in (*ATTRIBUTE_LOADS, "STORE_ATTR") and after.argval not in _WHOLE_VIEWS
        takes_item = _is_text(after) and last.opname in ("BINARY_SUBSCR", "STORE_SUBSCR")
        is_kept = after.argval == "self" and last.opname == "STORE_ATTR"
        if not (takes_attribute or takes_item or is_kept):
            yield name
        if isinstance(step.argval, tuple):
            yield step.argval[0]


def _is_text(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_CONST" and isinstance(step.argval, str)


def _is_copy(step: dis.Instruction) -> bool:
    return step.opname in ("COPY", "DUP_TOP")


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
