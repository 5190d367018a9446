"""The `deploy.slurm` section."""

import math
import re
from typing import Annotated

from tflaunch.spec.deploy_kinds import words
from tflaunch.spec.document import Node
from tflaunch.spec.kinds import DURATION, PATH, Kind, Refused, integer, items_of, pattern, text_of, word_of
from tflaunch.spec.section import Section

SLURM_NAME = pattern("a name with no spaces or quotes", r"(?a)\w[\w.@+-]*")
ANY_TYPE = "any"


def _read_time(node: Node) -> float:
    """Also as Slurm writes it, where that has one reading."""
    text = word_of(node)
    if re.fullmatch(r"\d+:\d\d", text):
        first, second = map(int, text.split(":"))
        raise Refused(f"this is ambiguous; write {first}h{second}m or {first}m{second}s")
    clock = re.fullmatch(r"(?:(\d{1,4})-|(?=.*:.*:))(\d{1,5})(?::([0-5]\d)(?::([0-5]\d))?)?", text)
    parts = zip(clock.groups("0"), (86400, 3600, 60, 1), strict=True) if clock else None
    seconds = sum(int(number) * unit for number, unit in parts) if parts else DURATION.read(node)
    if not 0 < seconds <= 365 * 86400:
        raise Refused("for the partition's default, leave this key out")
    return 60.0 * math.ceil(seconds / 60)


def _read_option(node: Node) -> str:
    option = re.fullmatch(r"(--[a-z][a-z-]*)(?:(=| +)(.+))?", text_of(node).strip())
    if not option or not option[0].isprintable():
        raise Refused("write the long form, one option to an item, and put an item that has a comma in quotes", node)
    name, value = option[1], option[3]
    if value is None:
        return name
    if quoted := re.fullmatch(r"""(["'])((?:(?!\1).)+)\1""", value):
        return f"{name}={quoted[2]}"
    if re.search(r"(^|\s)--?[A-Za-z]", value):
        raise Refused("put each option in an item of its own", node)
    return f"{name}={value}"


TIME = Kind("a time such as 4h, 90m, 4:00:00 or 1-12, up to a year", _read_time, str, DURATION.write)
OPTIONS = words(Kind("an option of sbatch such as --qos=high", _read_option, str))
PARTITIONS = Kind(
    "a partition's name, or a list of them",
    lambda node: ",".join(map(SLURM_NAME.read, items_of(node))),
    str | int | list[str | int],
)


class Slurm(Section, frozen=True):
    partition: Annotated[str | None, PARTITIONS, "Where the job queues."] = None
    account: Annotated[str | None, SLURM_NAME, "The account that is charged."] = None
    time: Annotated[float | None, TIME, "The time limit of each start."] = None
    requeues: Annotated[int, integer(0, 1000), "How often a job with checkpoints may queue again at that limit."] = 10
    gpu_type: Annotated[str | None, SLURM_NAME, "Slurm's name for the model of GPU, or `any`."] = None
    workers_per_node: Annotated[int, integer(1, 1024), "How many of the workers share a node."] = 1
    apptainer: Annotated[str | None, PATH, "The Apptainer image to run in; without it, the active environment."] = None
    options: Annotated[tuple[str, ...], OPTIONS, "More options for sbatch."] = ()
