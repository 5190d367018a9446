"""The `report` section: where the record goes, and what the run is held to."""

import re
from typing import Annotated

from tflaunch.spec.checkpoint import FOLDER
from tflaunch.spec.document import Node
from tflaunch.spec.kinds import NUMBER, PATH, Kind, Percent, Refused, items_of, text_of, word_of
from tflaunch.spec.section import Section

DEFAULT_REPORT_DIR = "tflaunch-report"
# The keys that name a record to read.
RECORDS = ("report.expect", "report.baseline")


def _read_share(node: Node) -> Percent | str:
    if word_of(node) == "any":
        return "any"
    if not (match := re.fullmatch(rf"{NUMBER}\s*%", word_of(node))):
        raise Refused("add the % sign: 2% is two hundredths" if re.fullmatch(NUMBER, word_of(node)) else "")
    return Percent(float(match[1]))


SHARE = Kind("a percentage such as 2%, or any", _read_share, str, str)
METRICS = Kind(
    "names of metrics, in which * stands for any text",
    lambda node: tuple(text_of(item).strip() for item in items_of(node)),
    str | list[str],
)


class Tolerance(Section, frozen=True):
    metrics: Annotated[Percent | str, SHARE, "How much worse a final metric may be, or `any`."] = Percent(2)
    speed: Annotated[Percent | str, SHARE, "How many fewer steps or epochs a second a fit may make."] = Percent(25)
    memory: Annotated[Percent | str, SHARE, "How much higher a peak of memory may be."] = Percent(15)
    higher_is_better: Annotated[
        tuple[str, ...], METRICS, "Metrics that improve as they rise. `*` stands for any text."
    ] = ()
    lower_is_better: Annotated[tuple[str, ...], METRICS, "Metrics that improve as they fall."] = ()
    ignore: Annotated[tuple[str, ...], METRICS, "Metrics that are shown and not judged."] = ()


class Report(Section, frozen=True):
    dir: Annotated[str | None, FOLDER, "Where run.json and report.html are written."] = None
    expect: Annotated[str | None, PATH, "A run.json whose GPUs and versions this machine must match."] = None
    baseline: Annotated[str | None, PATH, "A run.json that this run must not be worse than."] = None
    tolerance: Annotated[Tolerance, Tolerance, "How much worse than the baseline the run may be."] = Tolerance()
