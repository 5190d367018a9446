"""The body of a hand-written `for` loop, as its bytecode shows: what it reads, assigns and carries between steps."""

from __future__ import annotations

import argparse
import ctypes
import dis
import itertools
import sys
from collections.abc import Mapping
from types import CodeType, FrameType, SimpleNamespace
from typing import Any

import numpy as np

from tflaunch.inside import snapshot
from tflaunch.inside.resume import clocks, code
from tflaunch.inside.resume.places import Holder

VARIABLE_LOADS = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")
VARIABLE_STORES = ("STORE_NAME", "STORE_GLOBAL", "STORE_FAST", "STORE_DEREF")


class LoopBody:
    """Make this while `frame` asks for the loop's first number. It is empty if no `for` statement does the asking."""

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame
        self._all = list(dis.get_instructions(frame.f_code))
        loop, *rest = self._from_present()
        body = [step for step in rest if loop.opname == "FOR_ITER" and step.offset < loop.argval]
        self._offsets = {step.offset for step in body}
        # Comprehensions and lambdas.
        inner = [step.argval for step in body if isinstance(step.argval, CodeType)]
        inner_steps = [step for each in inner for part in code.with_nested(each) for step in dis.get_instructions(part)]
        self.instructions = [(step.opname, _argument_of(step)) for step in (*body, *inner_steps)]
        self.usage = code.usage_in([*body, *inner_steps])

        scope = self.scope()
        accesses = [pair for step in body for pair in _accesses(step)]
        assigned = {name for name, is_store in accesses if is_store}
        read_first = {name for name, is_store in dict(reversed(accesses)).items() if not is_store}
        read_inside = {name for each in inner for name in (*code.usage_of(each).globals, *each.co_freevars)}
        read_inside = (read_inside & scope.keys()) - assigned
        changed = code.changed_containers(body)
        # Such as `total` in `total += loss`, and `losses` in `losses.append(loss)`.
        self.carried = {
            name: scope[name]
            for name in sorted(read_first & scope.keys())
            if (name in assigned and not clocks.is_reading(scope[name]))
            or (name in changed and code.is_data(scope[name]))
        }
        # What a step assigns without reading it first, such as its loss.
        self._results = assigned - read_first
        self.variables = _Variables(self)
        self.variables.names = sorted(read_first | read_inside | (_read_from_earlier_steps(body) & scope.keys()))
        # The script's values that the body computes with, and those that it only compares.
        self.used: list[object] = [scope[name] for name in sorted(read_inside)]
        self.tested: list[object] = []
        self._sort_values(body, {name: scope[name] for name in read_first & scope.keys() - assigned - {*self.carried}})

    def scope(self) -> dict[str, object]:
        return {**self._frame.f_globals, **self._frame.f_locals}

    def results(self) -> dict[str, object]:
        return {name: value for name, value in self._frame.f_locals.items() if name in self._results}

    def assign(self, results: Mapping[str, object]) -> None:
        function = self._frame.f_code
        own = {*function.co_varnames, *function.co_cellvars, *function.co_freevars, *self._frame.f_locals}
        self._frame.f_globals.update({name: value for name, value in results.items() if name not in own})
        self._frame.f_locals.update({name: value for name, value in results.items() if name in own})
        if sys.version_info < (3, 13):  # A function's f_locals is only a copy.
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self._frame), ctypes.c_int(0))

    def is_leaving_on_purpose(self) -> bool:
        """While the loop's iterator is dropped: whether `break` or `return` does that, and not an exception."""
        present = self._from_present()[0]
        return present.opname == "POP_TOP" and present.offset in self._offsets

    def _from_present(self) -> list[dis.Instruction]:
        present = max(step.offset for step in self._all if step.offset <= self._frame.f_lasti)
        return [step for step in self._all if step.offset >= present and step.opname != "EXTENDED_ARG"]

    def _sort_values(self, body: list[dis.Instruction], values: dict[str, object]) -> None:
        line_starts = {offset for offset, _ in dis.findlinestarts(self._frame.f_code)}
        lines = list(itertools.accumulate(step.offset in line_starts for step in body))
        conditions = {line for line, step in zip(lines, body) if step.opname.startswith("POP_JUMP")}
        for at, (line, step) in enumerate(zip(lines, body)):
            for whole in (values[name] for name, _ in _accesses(step) if name in values):
                value = _part_read(whole, body[at + 1 :])
                is_tested = line in conditions and snapshot.is_plain(value) and not isinstance(value, np.ndarray)
                (self.tested if is_tested else self.used).append(_with_every_item(value))


class _Variables(Holder):
    def __init__(self, body: LoopBody) -> None:
        super().__init__(body)

    def set(self, name: Any, value: object) -> None:
        self.thing.assign({name: value})

    def _all(self) -> Any:
        return self.thing.scope()


def _part_read(value: Any, following: list[dis.Instruction]) -> object:
    """Such as that in `options.rate` or `options["rate"]`: the other options are free to change."""
    step, after = [*following, None, None][:2]
    if step and step.opname == "LOAD_ATTR" and isinstance(value, (SimpleNamespace, argparse.Namespace)):
        return _part_read(getattr(value, step.argval, None), following[1:])
    is_item = step and after and step.opname == "LOAD_CONST" and after.opname == "BINARY_SUBSCR"
    if step and is_item and isinstance(value, dict) and step.argval in value:
        return _part_read(value[step.argval], following[2:])
    return value


def _with_every_item(value: object, depth: int = 0) -> object:
    """A checksum of a dict of options has only those that the code names."""
    items = vars(value) if isinstance(value, (SimpleNamespace, argparse.Namespace)) else value
    if not isinstance(items, dict) or depth > snapshot.DEEPEST:
        return value
    return tuple((key, _with_every_item(item, depth + 1)) for key, item in items.items())


def _read_from_earlier_steps(body: list[dis.Instruction]) -> set[str]:
    """The variables that a step may read without having assigned them, as in `if step == 9: rate = 0.1`."""
    jumps = [step for step in body if step.opcode in (*dis.hasjrel, *dis.hasjabs) and step.argval > step.offset]
    sure_until: dict[str, float] = {}
    read = set()
    for step in body:
        for name, is_store in _accesses(step):
            if is_store:
                ends = (jump.argval for jump in jumps if jump.offset < step.offset < jump.argval)
                sure_until[name] = max(sure_until.get(name, 0), min(ends, default=float("inf")))
            elif step.offset >= sure_until.get(name, 0):
                read.add(name)
    return read


def _accesses(step: dis.Instruction) -> list[tuple[str, bool]]:
    """The variables that an instruction names, and whether it assigns each. Python 3.13 may join two in one."""
    if not step.opname.startswith((*VARIABLE_LOADS, *VARIABLE_STORES)):
        return []
    if not isinstance(step.argval, tuple):
        return [(step.argval, step.opname.startswith("STORE"))]
    return list(zip(step.argval, (step.opname.startswith("STORE"), step.opname.endswith("STORE_FAST"))))


def _argument_of(step: dis.Instruction) -> str:
    """Without what changes when the loop is moved in its file."""
    is_place = step.opcode in (*dis.hasjrel, *dis.hasjabs) or "code object" in step.argrepr
    return "" if is_place else step.argrepr
