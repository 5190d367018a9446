"""What goes with each release of CUDA: the drivers, the GPUs and the tools. A build says which release it needs."""

from __future__ import annotations

from typing import NamedTuple

from tflaunch.protocol.builds import Build
from tflaunch.protocol.messages import dotted

# The oldest driver that runs any release of that major version.
FIRST_DRIVER = {11: 450, 12: 525, 13: 580}
# By major compute capability.
FIRST_CUDA_FOR = {9: (11, 8), 10: (12, 8), 11: (13, 0), 12: (12, 8)}
# CUDA 13 and cuDNN 9.11 dropped the cards before this one.
TURING = (7, 5)
CUDNN_THAT_DROPPED_VOLTA = (9, 11)
OLDEST_PTXAS = (11, 8)
REFUSED_PTXAS = (12, 3, 103)


class Problem(NamedTuple):
    code: str
    cause: str
    fix: str


def driver_problem(build: Build, driver: str, driver_cuda: tuple[int, ...]) -> Problem | None:
    """`driver_cuda` is the latest release of CUDA that the driver supports."""
    if not build.cuda or not driver_cuda or driver_cuda[0] >= build.cuda[0]:
        return None
    major = build.cuda[0]
    needed = f"driver {FIRST_DRIVER[major]} or later" if major in FIRST_DRIVER else f"a driver for CUDA {major}"
    cause = f"driver {driver} is too old for {build.title}, which is built with CUDA {major}"
    return Problem("driver_too_old", cause, f"install {needed} on the host")


def card_problem(build: Build, capability: tuple[int, ...]) -> Problem | None:
    oldest = min(build.machine_code + build.ptx, default=())
    if capability >= oldest:
        return None
    return Problem(
        "card_too_old",
        f"{build.title} has no code for compute capability {dotted(capability)}",
        f"use a card of capability {dotted(oldest)} or later, or an older TensorFlow",
    )
