"""The exceptions that `tflaunch.configure()` raises, for programs to import."""

from tflaunch.protocol.errors import (
    CommandNotFound,
    GpuUnavailable,
    NotExecutable,
    SpecError,
    TflaunchError,
    TryLater,
    UsageError,
)

__all__ = ["CommandNotFound", "GpuUnavailable", "NotExecutable", "SpecError", "TflaunchError", "TryLater", "UsageError"]
