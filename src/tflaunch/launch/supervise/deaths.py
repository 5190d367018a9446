"""Saying what has killed the job, as far as the machine tells."""

from __future__ import annotations

import resource
import signal
from collections.abc import Sequence
from pathlib import Path

from tflaunch.host import cgroup
from tflaunch.host.cgroup import HostMemory
from tflaunch.protocol.messages import mebibytes
from tflaunch.protocol.progress import Buffer, read_buffers

CRASHES = {
    signal.SIGSEGV: "a library has used memory that is not its own",
    signal.SIGABRT: "a library has given up, and usually says why just before",
    signal.SIGBUS: "a mapped file has gone or is full; in a container, that is usually /dev/shm",
    signal.SIGILL: "a library needs instructions that this processor lacks, such as AVX",
    signal.SIGFPE: "a library has divided a whole number by zero",
}
# A buffer is named if its size is not known, or is at least this part of the peak.
NOTABLE_SHARE = 0.1


class Deaths:
    """Make this before the job starts, as the kernel only counts the processes that it has killed."""

    def __init__(self, progress: Path, *, in_container: bool) -> None:
        self._progress, self._in_container = progress, in_container
        self._before = cgroup.host_memory()

    def cause(self, status: int) -> str | None:
        """`status` is as a shell has it, so a script that has passed its child's on is explained too."""
        number = status - 128
        if number in CRASHES:
            return f"the job has crashed with {signal.Signals(number).name}: {CRASHES[signal.Signals(number)]}"
        if number != signal.SIGKILL:
            return None
        buffers = read_buffers(self._progress)
        if self._in_container:  # The engine has said if that was for memory.
            return "\n  ".join(["the job was killed", *_about(buffers, 0)]) if buffers else None
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
        return out_of_memory(self._before, cgroup.host_memory(), peak, buffers)


def out_of_memory(before: HostMemory, after: HostMemory, peak: int, buffers: Sequence[Buffer]) -> str | None:
    """`peak` is that of the job's largest process, in bytes."""
    if after.kills <= before.kills:
        return None
    if after.limit and after.times_at_limit > before.times_at_limit:
        cause = f"its container or cgroup has reached its limit of {mebibytes(after.limit)} of host memory"
        fix = "raise that limit (deploy.memory), or use less"
    else:
        cause, fix = (
            f"this machine's {mebibytes(after.total)} of memory were full",
            "use less, or run fewer jobs at once",
        )
    lines = [f"the kernel has killed the job, because {cause}", f"its largest process held up to {mebibytes(peak)}"]
    return "\n  ".join([*lines, *(_about(buffers, peak) or [f"fix: {fix}"])])


def _about(buffers: Sequence[Buffer], peak: int) -> list[str]:
    notable = [each for each in buffers if each.size is None or each.size >= NOTABLE_SHARE * peak]
    fixes = {
        "cache": 'cache to a file, as in `.cache("folder/name")`',
        "shuffle buffer": "shuffle before decoding, or with a smaller buffer",
    }
    lines = [f"it keeps in memory {each}" for each in sorted(notable, key=lambda each: -(each.size or 0))[:3]]
    return [*lines, *(f"fix: {fix}" for kind, fix in fixes.items() if any(each.kind == kind for each in notable))]
