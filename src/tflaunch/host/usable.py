"""Which of a machine's GPUs a given build of TensorFlow can use."""

from __future__ import annotations

from msgspec.structs import replace

from tflaunch.host.model import Fault, Gpu, Host
from tflaunch.protocol.builds import Build
from tflaunch.protocol.compatibility import card_problem, driver_problem
from tflaunch.protocol.releases import release_of


def as_usable_by(build: Build, host: Host) -> Host:
    """The host, with a fault on the driver or on each card that this build cannot use."""

    def judged(gpu: Gpu) -> Gpu:
        problem = card_problem(build, gpu.capability) if gpu.capability and not gpu.fault else None
        return (
            replace(gpu, fault=problem and Fault(*problem), slices=tuple(map(judged, gpu.slices))) if problem else gpu
        )

    problem = driver_problem(build, str(host.driver_version), release_of(host.cuda_version or ""))
    return replace(host, gpus=tuple(map(judged, host.gpus)), fault=host.fault or (problem and Fault(*problem)))
