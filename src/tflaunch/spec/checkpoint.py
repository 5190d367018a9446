"""The `checkpoint` section, and the kind of folder that it shares with `report`."""

import re
from typing import Annotated

from msgspec import Struct

from tflaunch.spec.document import Node
from tflaunch.spec.kinds import DURATION, PATH, Kind, Refused, choice, whole_number, word_of
from tflaunch.spec.section import Section

URL = re.compile(r"\s*[A-Za-z][A-Za-z0-9+.-]*://")
# Without braces, this is only text in a folder's name.
BARE_VARIABLE = re.compile(r"(?<!\$)\$([A-Za-z_]\w*)", re.ASCII)
INSTEAD_OF_URL = "mount the storage as a folder (a volume, gcsfuse, mountpoint-s3), and give that folder's path"


class Interval(Struct, frozen=True):
    """One of the two is set."""

    seconds: float = 0.0
    steps: int = 0


def _read_folder(node: Node) -> str:
    path: str = PATH.read(node)
    if URL.match(path):
        raise Refused(INSTEAD_OF_URL)
    return path


def _read_interval(node: Node) -> Interval:
    text = word_of(node)
    if text.isdigit():
        raise Refused(f"give it a unit: `{text} steps`, {text}s or {text}m")
    if steps := re.fullmatch(r"(\d[\d_]*)\s*(?:steps?|batch(?:es)?)", text):
        return Interval(steps=whole_number(Node(steps[1].replace("_", ""), node.place), 1, 10**12))
    return Interval(seconds=DURATION.read(node))


def _write_interval(interval: Interval) -> object:
    return f"{interval.steps} steps" if interval.steps else DURATION.write(interval.seconds)


FOLDER = Kind("the path of a folder, in which ${NAME} is a variable", _read_folder, str)
INTERVAL = Kind("a time such as 10m, or a count such as `500 steps`", _read_interval, str, _write_interval)


class Checkpoint(Section, frozen=True):
    dir: Annotated[str | None, FOLDER, "The folder in which training is saved, so that it can resume after a stop."] = (
        None
    )
    every: Annotated[Interval | None, INTERVAL, "How often to save besides each epoch's end: `10m` or `500 steps`."] = (
        None
    )
    on_change: Annotated[
        str, choice("stop", "resume", "fresh"), "What to do with saved work if the job has changed since."
    ] = "stop"
