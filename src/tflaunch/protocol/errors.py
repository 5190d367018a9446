"""tflaunch's own failures, each with its exit status."""

from __future__ import annotations

KUBERNETES_JOB_VARIABLE = "TFLAUNCH_KUBERNETES_JOB"
# Under a Job that sets that variable, a worker that ends only because another did has this uncounted status.
BYSTANDER_STATUS = 79


class TflaunchError(Exception):
    """What went wrong and, where it is known, what to do about it."""

    status = 1

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.cause}\n  fix: {self.fix}" if self.fix else self.cause


class UsageError(TflaunchError):
    status = 2


class Regression(TflaunchError):
    """The job succeeded, and is worse than its baseline."""

    status = 65


class GpuUnavailable(TflaunchError):
    """The GPUs asked for are absent or unusable."""

    status = 69


class TryLater(TflaunchError):
    """The GPUs are busy, or a peer is missing."""

    status = 75


class SpecError(TflaunchError):
    """The spec is wrong, or cannot work with this script or these stored files."""

    status = 78


class TimedOut(TflaunchError):
    status = 124


class NotExecutable(TflaunchError):
    status = 126


class CommandNotFound(TflaunchError):
    status = 127
