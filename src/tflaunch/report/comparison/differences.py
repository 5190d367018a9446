"""What else differs between two runs: where to look for the cause of a regression."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterator

from tflaunch.report.comparison.model import Difference
from tflaunch.report.model import RunRecord
from tflaunch.report.summary import gpu_models, run_figures


def differences_of(old: RunRecord, new: RunRecord) -> tuple[Difference, ...]:
    # The first releases did not list every package.
    olds, news = (_facts(each, all_packages=bool(old.packages and new.packages)) for each in (old, new))
    if old.cpu and new.cpu:
        olds["CPU"], news["CPU"] = old.cpu, new.cpu
    names = (name for name in olds | news if olds.get(name) != news.get(name))
    return tuple(Difference(name, olds.get(name), news.get(name)) for name in names)


def _facts(record: RunRecord, *, all_packages: bool) -> dict[str, str | None]:
    figures = run_figures(record)
    spec = {key: value for key, value in record.spec.items() if key != "report"}
    return {
        "commit": figures.get("Commit"),
        "command": re.sub(r"^\S*python[\d.]* ", "", shlex.join(record.command)),
        "GPU": gpu_models(gpu.name for gpu in record.gpus),
        "driver": record.driver_version,
        "image": figures.get("Image"),
        **dict(_keys("spec ", spec)),
        **record.versions,
        **(record.packages if all_packages else {}),
    }


def _keys(prefix: str, section: dict[str, object]) -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _keys(f"{prefix}{key}.", value)
        else:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value)
