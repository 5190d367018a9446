"""What a check says."""

from __future__ import annotations

import functools
from typing import Literal

from msgspec import Struct

Level = Literal["ok", "note", "unchecked", "warning", "error"]


class Finding(Struct, frozen=True):
    """`code` is for programs and never changes; `cause` is what was found, good or bad."""

    level: Level
    code: str
    cause: str
    fix: str = ""
    topic: str = ""


ok = functools.partial(Finding, "ok")
note = functools.partial(Finding, "note")
unchecked = functools.partial(Finding, "unchecked")
warning = functools.partial(Finding, "warning")
error = functools.partial(Finding, "error")
