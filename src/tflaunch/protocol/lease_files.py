"""The lease files that a process holds. A lease lasts as long as any process has one of its files open."""

from __future__ import annotations

import contextlib
import os

SUFFIX = ".lease"
# Clear of the standard streams, which may be closed, and of the numbers that shell scripts redirect.
FIRST_DESCRIPTOR = 113


def open_leases() -> list[int]:
    """Their descriptors. They are looked up each time, as a program may close one and use its number again."""
    with contextlib.suppress(OSError):
        return list(filter(_is_lease, map(int, os.listdir("/proc/self/fd"))))
    return []


def _is_lease(descriptor: int) -> bool:
    if descriptor >= FIRST_DESCRIPTOR:
        with contextlib.suppress(OSError):
            return os.get_inheritable(descriptor) and os.readlink(f"/proc/self/fd/{descriptor}").endswith(SUFFIX)
    return False
