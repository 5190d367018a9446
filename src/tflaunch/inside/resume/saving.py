"""When a loop saves: on its schedule and in the background, or at once for a signal. All workers save at one step."""

from __future__ import annotations

import threading
import time
from pathlib import Path
from typing import Any, Callable

from tflaunch.inside.cluster.agreeing import agree, is_chief
from tflaunch.inside.resume import format as checkpoint
from tflaunch.inside.resume.matching import Claim
from tflaunch.inside.resume.stopping import Guard
from tflaunch.protocol.errors import TryLater

# A small checkpoint is written in a moment. Waiting for that means that a crash in the next step loses nothing.
SMALL_BYTES = 1 << 20
SMALL_WAIT_S = 0.25
# A scheduler signals the workers one after another.
SIGNAL_SPREAD_S = 1.0
Capture = Callable[[], "dict[str, Any]"]


class Saver:
    """`all_capture` is for variables that the workers can only read together."""

    def __init__(self, claim: Claim, path: Path, steps: int, all_capture: bool, default_s: float | None = None) -> None:
        self.job = job = claim.job
        self._claim = claim
        self.path = path
        self.guard = Guard(job)
        self.is_chief = is_chief(job)
        self.captures = self.is_chief or all_capture
        self.every_steps = job.plan.save_every_steps
        self.every_s = default_s if job.plan.save_every_s is None and not self.every_steps else job.plan.save_every_s
        self.steps = steps
        self._due = False
        self._saved_at = time.monotonic()
        self._writer: threading.Thread | None = None

    def between_steps(self, capture: Capture | None, *, steps: int = 0, due: bool = False, now: bool = False) -> bool:
        """Save if it is time to, and then obey any signal. Returns whether a worker had one, or asked to save `now`."""
        before, self.steps = self.steps, self.steps + steps
        self._due |= due or bool(self.every_steps and self.steps // self.every_steps > before // self.every_steps)
        self._due |= self.every_s is not None and time.monotonic() - self._saved_at >= self.every_s
        signalled, self.guard.save_wanted = self.guard.save_wanted, False
        # While a write is under way, the next save is put off: waiting would pause training, and a copy takes memory.
        is_time = self._due and not (self._writer and self._writer.is_alive())
        votes = agree(self.job, "save", [now or signalled or self.guard.is_ending, is_time])
        if not any(urgent for urgent, _ in votes):
            if votes[0][1] and capture:
                self.save(capture)
            return False
        self.guard.saving = True
        try:
            if capture:
                self.save(capture)
            self.wait()
            ending = agree(self.job, "saved", self.guard.is_ending)
        finally:
            self.guard.saving = False
        self._obey(ending, saved=capture is not None)
        return True

    def save(self, capture: Capture) -> dict[str, Any] | None:
        """Copy the state to host memory, and start to write it."""
        self.wait()
        contents = capture() if self.captures else None
        self._due, self._saved_at = False, time.monotonic()
        if contents and self.is_chief:
            self._writer = threading.Thread(target=self.write, args=(contents,), daemon=False)
            self._writer.start()
            if sum(getattr(value, "nbytes", 0) for value in contents["variables"]) < SMALL_BYTES:
                self._writer.join(SMALL_WAIT_S)
        return contents

    def write(self, contents: dict[str, Any]) -> None:
        checkpoint.save(self.job, self.path, {"fit": self._claim.as_saved(), **contents}, self._claim.note_saving)

    def wait(self) -> None:
        if self._writer:
            self._writer.join()

    def close(self) -> None:
        self.guard.saving = True
        try:
            self.wait()
        finally:
            self.guard.saving = False
            self.guard.close()

    def _obey(self, ending: list[bool], saved: bool) -> None:
        if any(ending):
            if self.is_chief and saved and checkpoint.was_written(self.job, self.path):
                self.job.notice(f"saved step {self.steps} in {self.path}; the same command resumes it", warning=False)
            deadline = time.monotonic() + SIGNAL_SPREAD_S
            while not self.guard.is_ending and time.monotonic() < deadline:
                time.sleep(0.02)
        self.guard.carry_out()
        if any(ending):
            self.job.fail(TryLater(f"worker {ending.index(True)} was told to stop", "start all of the workers again"))
