"""This machine's processes, from /proc."""

import ctypes
import os
import signal

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
libc = ctypes.CDLL(None)


def die_with_parent() -> None:
    libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def descendants(ancestor: int) -> set[int]:
    return {pid for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))) if descends_from(pid, ancestor)}


def descends_from(pid: int, ancestor: int) -> bool:
    """True for the ancestor itself. False also for a pid of another namespace, as NVML gives in most containers."""
    try:
        while pid and pid != ancestor:
            with open(f"/proc/{pid}/stat", "rb") as stat:
                pid = int(stat.read().rpartition(b")")[2].split()[1])
    except OSError:
        return False
    return pid == ancestor
