"""`timeout.total` and `timeout.stall`."""

from __future__ import annotations

import time
from pathlib import Path

from tflaunch.protocol.messages import duration
from tflaunch.protocol.progress import AwakeClock, read_pulses
from tflaunch.spec.model import Timeout

# A process that is alive writes its pulse every second. This allows for one that is only a little late.
LATENESS_S = 5.0


class TimeLimits:
    """Make this as the job starts: the wait for its GPUs does not count."""

    def __init__(self, timeout: Timeout, progress: Path, grace_s: float) -> None:
        self.grace_s = grace_s
        self._timeout, self._progress = timeout, progress
        self._started, self._clock = time.monotonic(), AwakeClock()
        # By pulse: when it was last written, and this clock's time when that was first seen.
        self._seen: dict[str, tuple[int, float]] = {}

    def reached(self) -> str | None:
        total, stall = self._timeout.total, self._timeout.stall
        if total and time.monotonic() - self._started >= total:
            return f"the job has run for {duration(total)}, which is its timeout.total"
        if stall and self._silence_s() >= stall:
            return f"the job has made no progress for {duration(stall)}, which is its timeout.stall"
        return None

    def _silence_s(self) -> float:
        """A library that hangs while it holds Python's lock also stops the pulse, so its age counts too."""
        self._clock.lap()
        now, silences = self._clock.total, [0.0]
        for name, (pulse, written) in read_pulses(self._progress).items():
            if self._seen.get(name, (0,))[0] != written:
                self._seen[name] = written, now
            silences.append(pulse.silent_s + max(0.0, now - self._seen[name][1] - LATENESS_S))
        return max(silences)
