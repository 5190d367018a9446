"""Refusing a machine that differs from the one in a record."""

from __future__ import annotations

import msgspec
from msgspec import Struct

from tflaunch.host.model import Host
from tflaunch.plan.model import Plan
from tflaunch.protocol.errors import GpuUnavailable, SpecError
from tflaunch.protocol.files import expand_path
from tflaunch.protocol.software import EXPECT_FIX, differences
from tflaunch.protocol.version import __version__
from tflaunch.report.files import RECORD_FIX, read_named_record
from tflaunch.report.summary import gpu_models
from tflaunch.spec.load import LoadedSpec


class _Gpu(Struct):
    name: str


class _Expected(Struct):
    """The part of run.json that is compared. A key that was deleted is not."""

    version: int
    gpus: list[_Gpu] | msgspec.UnsetType = msgspec.UNSET
    driver_version: str | None = None
    versions: dict[str, str] = {}


def check_expected(
    path: str, loaded: LoadedSpec, plan: Plan, host: Host, versions: dict[str, str] | None
) -> dict[str, str]:
    """Raise if anything differs. With the job's `versions` unknown, returns those that its Python must still check."""
    record = _read(path, loaded)
    expected = {}
    if record.gpus is not msgspec.UNSET:
        expected["GPUs"] = gpu_models(gpu.name for gpu in record.gpus)
    # A run on the CPU owes nothing to the driver.
    if record.driver_version and record.gpus != []:
        expected["driver"] = record.driver_version
    unchecked = {name: version for name, version in record.versions.items() if not versions and name != "tflaunch"}
    expected |= {name: version for name, version in record.versions.items() if name not in unchecked}
    here = {"GPUs": gpu_models(gpu.name for gpu in plan.gpus), "driver": host.driver_version or ""}
    if lines := differences(expected, here | (versions or {"tflaunch": __version__})):
        raise GpuUnavailable(f"this machine differs from the one in {path}:{lines}", EXPECT_FIX)
    return unchecked


def _read(path: str, loaded: LoadedSpec) -> _Expected:
    where = f"{loaded.where('report.expect')}: {path}" if path == loaded.spec.report.expect else path
    expected = read_named_record(expand_path(path), where, _Expected)
    if expected.gpus is msgspec.UNSET and not expected.driver_version and not expected.versions:
        raise SpecError(f"{where}: not the record of a run: it names no GPUs, driver or versions", RECORD_FIX)
    return expected
