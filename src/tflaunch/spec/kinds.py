"""The kinds of value that a key can take: how each is read, written back, and described to editors."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tflaunch.spec.document import Node

NUMBER = r"(\d{1,12}(?:\.\d{1,9})?|\.\d{1,9})"
MIB_PER_UNIT = {"k": 1 / 1024, "m": 1, "g": 1024, "t": 1024 * 1024}
SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
# The most digits that NUMBER takes, so that any time can be written back.
LONGEST_S = 999_999_999_999.0
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Refused(ValueError):
    """A value that its key does not take, with advice if there is any, and the item at fault if it is one of many."""

    def __init__(self, advice: str = "", node: Node | None = None) -> None:
        self.advice = advice
        self.node = node


class Kind(Struct, frozen=True, eq=False):
    allowed: str
    read: Callable[[Node], Any]
    written_as: Any
    write: Callable[[Any], Any] = msgspec.to_builtins


class Percent(Struct, frozen=True):
    value: float

    def __str__(self) -> str:
        return f"{self.value:.9f}".rstrip("0").rstrip(".") + "%"


def suggest(word: str, known: Iterable[str]) -> str:
    import difflib

    close = difflib.get_close_matches(word[:100].lower(), list(known), n=1)
    return f"did you mean `{close[0]}`?" if close else ""


def text_of(node: Node) -> str:
    if not isinstance(node.value, str) or node.is_null:
        raise Refused(node=node)
    if "\0" in node.value:
        raise Refused("remove the NUL character", node)
    return node.value


def word_of(node: Node) -> str:
    return text_of(node).strip().lower()


def items_of(node: Node) -> list[Node]:
    """The items of a list, or of text with commas."""
    if isinstance(node.value, list):
        return node.value
    return [Node(part, node.place, quoted=True) for part in text_of(node).split(",") if part.strip()]


def refuse_leading_zero(digits: str, node: Node) -> None:
    if re.match(r"[+-]?0\d", digits):
        raise Refused("some programs read a leading zero as octal; write the number without it", node)


def whole_number(node: Node, least: int, most: int) -> int:
    digits = word_of(node)
    refuse_leading_zero(digits, node)
    try:
        number: int = msgspec.convert(digits, Annotated[int, Meta(ge=least, le=most)], strict=False)
    except msgspec.ValidationError:
        raise Refused(node=node) from None
    return number


def integer(least: int, most: int, *words: str) -> Kind:
    def read(node: Node) -> int | str:
        return word_of(node) if word_of(node) in words else whole_number(node, least, most)

    number = Annotated[int, Meta(ge=least, le=most)]
    allowed = ", or ".join([f"a whole number from {least} to {most}", *words])
    return Kind(allowed, read, number | Literal[words] if words else number)


def choice(*words: str) -> Kind:
    def read(node: Node) -> str:
        spelled = {re.sub(r"[-_ ]", "", word): word for word in words}
        found = spelled.get(re.sub(r"[-_ ]", "", word_of(node)))
        if found is None:
            raise Refused(suggest(word_of(node), words))
        return found

    return Kind(", ".join(words), read, Literal[words])


def pattern(allowed: str, expression: str, *, lower: bool = False) -> Kind:
    def read(node: Node) -> str:
        text = word_of(node) if lower else text_of(node).strip()
        if not re.fullmatch(expression, text):
            raise Refused(node=node)
        return text

    return Kind(allowed, read, str)


def size(smallest_bare: int, *, percent: bool = False) -> Kind:
    """A size in MiB. GB and GiB are the same here, as they are on a GPU's box."""

    def read(node: Node) -> int | Percent:
        match = re.fullmatch(rf"{NUMBER}\s*(?:([kmgt])i?b?|(%))?", word_of(node))
        if not match:
            raise Refused("write a decimal point, and no commas" if "," in word_of(node) else "")
        digits, unit, percent_sign = match.groups()
        refuse_leading_zero(digits, node)
        amount = float(digits)
        if percent_sign:
            if not percent or not 0 < amount <= 100:
                raise Refused
            return Percent(amount)
        if not unit and amount and (amount < smallest_bare or not amount.is_integer()):
            other = f"{amount * 100:g}%" if percent and amount <= 1 else f"{digits}MiB"
            raise Refused(f"this number is ambiguous; write {digits}GiB or {other}")
        mib = int(amount * MIB_PER_UNIT[unit or "m"])
        if mib < 1:
            raise Refused
        return mib

    def write(value: int | Percent) -> str:
        return str(value) if isinstance(value, Percent) else f"{value}MiB"

    return Kind(
        "a size such as 3GiB or 512MiB" + (", or a percentage such as 25%" if percent else ""), read, int | str, write
    )


def _read_boolean(node: Node) -> bool:
    if word_of(node) not in BOOLEANS:
        raise Refused(suggest(word_of(node), ["true", "false"]))
    return BOOLEANS[word_of(node)]


def _read_duration(node: Node) -> float:
    text = word_of(node)
    part = rf"{NUMBER}\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?|rs?)?|d(?:ays?)?)\s*"
    if text == "0":
        return 0.0
    if not re.fullmatch(f"(?:{part})+", text):
        raise Refused(f"give it a unit: {text}s or {text}m" if text.isdigit() else "")
    seconds = sum(float(amount) * SECONDS_PER_UNIT[unit[0]] for amount, unit in re.findall(part, text))
    return min(round(seconds, 3), LONGEST_S)


def _read_filled_text(node: Node) -> str:
    if not text_of(node).strip():
        raise Refused
    return text_of(node)


BOOLEAN = Kind("true or false", _read_boolean, bool)
DURATION = Kind("a time such as 90s, 30m or 1h30m", _read_duration, str | Literal[0], lambda s: f"{s}s")
TEXT = Kind("text", _read_filled_text, str)
PATH = Kind("a path", _read_filled_text, str)
