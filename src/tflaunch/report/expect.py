"""Refusing a machine that differs from the one in a record."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from tflaunch.host.model import Host
from tflaunch.plan.model import Plan
from tflaunch.protocol.errors import GpuUnavailable, SpecError
from tflaunch.protocol.files import expand_path
from tflaunch.report.versions import software_versions
from tflaunch.spec.load import LoadedSpec

MAX_RECORD_BYTES = 16 << 20


class _Card(Struct):
    name: str


class _Expected(Struct):
    """The part of run.json that is compared. A key that was deleted is not."""

    version: int
    gpus: list[_Card] | msgspec.UnsetType = msgspec.UNSET
    driver_version: str | None = None
    versions: dict[str, str] = {}


def check_expected(path: str, loaded: LoadedSpec, plan: Plan, host: Host) -> None:
    expected = _read(path, loaded)
    here = software_versions()
    pairs: dict[str, tuple[Any, Any]] = {}
    if expected.gpus is not msgspec.UNSET:
        pairs["cards"] = (_models(card.name for card in expected.gpus), _models(gpu.name for gpu in plan.gpus))
    # A run on the CPU owes nothing to the driver.
    if expected.driver_version and expected.gpus != []:
        pairs["driver"] = (expected.driver_version, host.driver_version)
    pairs |= {name: (version, here.get(name)) for name, version in expected.versions.items()}
    lines = [
        f"\n  {what}: expected {then}, found {now or 'none'}" for what, (then, now) in pairs.items() if then != now
    ]
    if lines:
        raise GpuUnavailable(
            f"this machine differs from the one in {path}:{''.join(lines)}",
            "use a machine that matches; to accept this one, record a run with --report and expect that",
        )


def _models(names: Iterable[str]) -> str:
    return " and ".join(f"{count} x {name}" for name, count in sorted(Counter(names).items())) or "no GPU"


def _read(path: str, loaded: LoadedSpec) -> _Expected:
    where = f"{loaded.where('report.expect')}: {path}" if path == loaded.spec.report.expect else path
    fix = "name the run.json that `tflaunch run --report DIR` wrote"
    try:
        with open(expand_path(path), "rb") as file:
            data = file.read(MAX_RECORD_BYTES + 1)
        if len(data) > MAX_RECORD_BYTES:
            raise ValueError(f"it is over {MAX_RECORD_BYTES >> 20} MiB")
        document = msgspec.json.decode(data.decode("utf-8-sig"), type=dict[str, Any])
        if isinstance(version := document.get("version"), int) and version > 1:
            raise SpecError(f"{where}: found a record of version {version}; allowed: 1", "upgrade tflaunch")
        expected = msgspec.convert(document, _Expected)
    except OSError as error:
        raise SpecError(f"{where}: {error.strerror}", fix) from None
    except (ValueError, RecursionError) as error:
        raise SpecError(f"{where}: not the record of a run: {error}", fix) from None
    if expected.gpus is msgspec.UNSET and not expected.driver_version and not expected.versions:
        raise SpecError(f"{where}: not the record of a run: it names no cards, driver or versions", fix)
    return expected
