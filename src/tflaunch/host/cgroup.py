"""The CPU quota and the memory of this process's control group."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

MEMBERSHIP, ROOT, KERNEL_COUNTS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"), Path("/proc/vmstat")


class HostMemory(NamedTuple):
    """Sizes are in bytes, and counts are since the group was made."""

    total: int
    # The tightest of this group's and those above it, and how often its group has come up against it.
    limit: int | None
    times_at_limit: int
    # The processes that the kernel has killed for memory: in this group or, where that is not told, on the machine.
    kills: int


def cpu_quota(membership: Path = MEMBERSHIP, root: Path = ROOT) -> float | None:
    """The tightest quota, in CPUs, of this group and those above it."""
    quotas = []
    for folder in _folders("cpu", membership, root):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def host_memory(membership: Path = MEMBERSHIP, root: Path = ROOT, kernel_counts: Path = KERNEL_COUNTS) -> HostMemory:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits: list[tuple[int, int]] = []
    kills = []
    for folder in _folders("memory", membership, root):
        events = _counts(folder / "memory.events") or _counts(folder / "memory.oom_control")
        kills.append(events.get("oom_kill"))
        limit = "".join(_words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes"))
        if limit.isdigit() and int(limit) < total:
            # With swap accounting, version 1 counts in the second file.
            failures = _words(folder / "memory.failcnt") + _words(folder / "memory.memsw.failcnt")
            limits.append((int(limit), events.get("oom", sum(map(int, failures)))))
    killed = next((each for each in kills if each is not None), _counts(kernel_counts).get("oom_kill", 0))
    tightest, times = min(limits, default=(0, 0))
    return HostMemory(total, tightest or None, times, killed)


def _folders(controller: str, membership: Path, root: Path) -> Iterator[Path]:
    """This group's and those above it. A container may have its own mounted as the root, so some may be missing."""
    with contextlib.suppress(OSError):
        for _, controllers, group in (line.split(":", 2) for line in membership.read_text().splitlines()):
            if not controllers or controller in controllers.split(","):
                mount, relative = root / controller if controllers else root, Path(group.lstrip("/"))
                yield from (mount / folder for folder in (relative, *relative.parents))


def _words(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return path.read_text().split()
    return []


def _counts(path: Path) -> dict[str, int]:
    words = _words(path)
    return dict(zip(words[::2], map(int, words[1::2]), strict=False))
