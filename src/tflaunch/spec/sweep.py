"""The `sweep` section: its trials, their numbers, and the placeholders that their values fill."""

import math
import re
from collections.abc import Iterable
from typing import Annotated

from msgspec import Struct, field

from tflaunch.protocol.errors import SpecError
from tflaunch.spec.document import Node
from tflaunch.spec.kinds import Kind, Refused, integer, items_of, suggest, text_of
from tflaunch.spec.section import Section

MAX_TRIALS = 10_000
NAME = r"[A-Za-z_][A-Za-z0-9_.-]*"
# {{name}} stands for the text {name}. ${name} belongs to a shell, and other braces, as in JSON, are only text.
PLACEHOLDER = re.compile(rf"\{{(\{{{NAME}\}})\}}|(?<!\$)\{{({NAME})\}}")
# As in {trial:03d}, {lr:.0e} or {lr!r}, but not in Hydra's {lr:0.1}.
FORMATTED = re.compile(rf"(?<![${{])\{{({NAME})(?:![rsa]|:[<>^+\d.,_]*[defgsx%]|:[<>^.0]\d+)\}}")
TRIAL_NUMBER = "trial"


def _read_values(node: Node) -> tuple[str, ...]:
    values: dict[str, None] = {}
    for item in items_of(node):
        if not isinstance(item.value, str):
            raise Refused('a value is text, so put this one in quotes: "[64, 32]"', item)
        value = text_of(Node(item.value, item.place, quoted=True))
        value = value if isinstance(node.value, list) else value.strip()
        if value in values:
            raise Refused("this value is listed twice; to repeat a trial, sweep over a seed", item)
        values[value] = None
    if not values:
        raise Refused("list at least one value", node)
    return tuple(values)


def _read_grid(node: Node) -> dict[str, tuple[str, ...] | None]:
    if not isinstance(node.value, dict):
        raise Refused("write each as `lr: [0.1, 0.01]`")
    for name, values in node.value.items():
        key = Node(name, values.key_place or values.place, quoted=True)
        if not re.fullmatch(NAME, name):
            raise Refused("a name starts with a letter, and has letters, digits, `_`, `.` and `-`", key)
        if name == TRIAL_NUMBER:
            raise Refused("{trial} is the trial's number; choose another name", key)
    return {name: None if values.is_null else _read_values(values) for name, values in node.value.items()}


Scalar = str | float | bool | None
GRID = Kind("a mapping of names to lists of values", _read_grid, dict[str, list[Scalar] | Scalar])


class Trial(Struct, frozen=True):
    number: int
    values: dict[str, str]

    @property
    def folder(self) -> str:
        return f"trial-{self.number}"

    @property
    def title(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.values.items())

    def fill(self, text: str) -> str:
        """Braces in a value are not read again."""
        values = self.values | {TRIAL_NUMBER: str(self.number)}
        return PLACEHOLDER.sub(lambda found: found[1] or values[found[2]], text)


class Sweep(Section, frozen=True):
    over: Annotated[dict[str, tuple[str, ...]], GRID, "The values of each {name}; a trial for each combination."] = (
        field(default_factory=dict)
    )
    parallel: Annotated[int | None, integer(1, MAX_TRIALS), "The most trials that run at once."] = None

    @property
    def size(self) -> int:
        """The number of trials: 0 if there is no sweep."""
        return math.prod(map(len, self.over.values())) if self.over else 0

    def trial(self, number: int) -> Trial:
        """Trials are numbered from 0, as nested loops would run them: the last name changes fastest."""
        chosen, rest = {}, number
        for name, values in reversed(self.over.items()):
            rest, index = divmod(rest, len(values))
            chosen[name] = values[index]
        return Trial(number, {name: chosen[name] for name in self.over})

    def check_size(self, where: str) -> None:
        if self.size > MAX_TRIALS:
            lengths = " x ".join(str(len(values)) for values in self.over.values())
            raise SpecError(f"{where}: found {lengths[:80]} trials; allowed: at most {MAX_TRIALS:,}")

    def check_placeholders(self, texts: Iterable[str], where: str) -> None:
        """`texts` are the words of the command and the values of `env`."""
        texts = list(texts)
        for found in (found for text in texts for found in FORMATTED.finditer(text)):
            if found[1] in (*self.over, TRIAL_NUMBER):
                raise SpecError(
                    f"{where}: found {found[0]}, but a placeholder takes no format", f"write {{{found[1]}}}"
                )
        used = placeholders_in(texts)
        for name in sorted(used - {*self.over, TRIAL_NUMBER}):
            raise SpecError(
                f"{where}: there are no values for {{{name}}}; found: {', '.join(self.over)}",
                suggest(name, self.over) or f"give it values, or write {{{{{name}}}}} to pass on the text {{{name}}}",
            )
        for name in (name for name in self.over if name not in used):
            raise SpecError(
                f"{where}: {name} is never used, so its trials would all be the same",
                f"put {{{name}}} in the command, or in a value of `env`",
            )


def placeholders_in(texts: Iterable[str]) -> set[str]:
    return {found[2] for text in texts for found in PLACEHOLDER.finditer(text) if found[2]}
