"""The body of a hand-written `for` loop, as its bytecode shows: what it reads, assigns and carries between steps."""

from __future__ import annotations

import argparse
import ctypes
import dis
import itertools
import sys
from collections.abc import Mapping
from types import FrameType, SimpleNamespace

import numpy as np

from tflaunch.inside import snapshot
from tflaunch.inside.resume import clocks, code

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
        self.instructions = [(step.opname, _argument_of(step)) for step in body]

        scope = {**frame.f_globals, **frame.f_locals}
        accesses = [pair for step in body for pair in _accesses(step)]
        self.assigned = assigned = {name for name, is_store in accesses if is_store}
        read_first = {name for name, is_store in dict(reversed(accesses)).items() if not is_store}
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
        # The script's values that the body computes with, and those that it only compares.
        self.used: list[object] = []
        self.tested: list[object] = []
        self._sort_values(body, {name: scope[name] for name in read_first & scope.keys() - assigned - {*self.carried}})

    def results(self) -> dict[str, object]:
        return {name: value for name, value in self._frame.f_locals.items() if name in self._results}

    def assign(self, results: Mapping[str, object]) -> None:
        self._frame.f_locals.update(results)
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
        for line, step, after in zip(lines, body, [*body[1:], *body[-1:]]):
            for value in (values[name] for name, _ in _accesses(step) if name in values):
                if after.opname == "LOAD_ATTR" and isinstance(value, (SimpleNamespace, argparse.Namespace)):
                    value = getattr(value, after.argval, None)
                is_tested = line in conditions and snapshot.is_plain(value) and not isinstance(value, np.ndarray)
                (self.tested if is_tested else self.used).append(value)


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
