"""The ways to name GPUs: ids, model names, compute capabilities, and the short forms of `gpus`."""

from __future__ import annotations

import re
from typing import Literal

from tflaunch.spec.document import Node
from tflaunch.spec.kinds import Kind, Refused, items_of, refuse_leading_zero, suggest, text_of, word_of

GPUS_SHORT_FORM = Literal["all", "none"] | int | str | list[int | str]


def _read_id(node: Node) -> str:
    text = word_of(node)
    if index := re.fullmatch(r"(?:/?(?:physical_device:|device:)?gpu:|cuda:)?([0-9]{1,4})(?::([0-9]{1,2}))?", text):
        for digits in filter(None, index.groups()):
            refuse_leading_zero(digits, node)
        return ":".join(filter(None, index.groups()))
    if uuid := re.fullmatch(r"(gpu|mig)-([0-9a-f][0-9a-f-]{0,35})", text):
        return f"{uuid[1].upper()}-{uuid[2]}"
    raise Refused(suggest(text, ["all", "none"]) or "to choose by model, use `gpus: {name: ...}`", node)


def _read_ids(node: Node) -> tuple[str, ...]:
    if not items_of(node):
        raise Refused("for no GPU, write `gpus: none`")
    return tuple(_read_id(item) for item in items_of(node))


def name_words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())


def _read_names(node: Node) -> tuple[str, ...]:
    names = tuple(text_of(item).strip() for item in items_of(node))
    if not names or not all(map(name_words, names)):
        raise Refused
    return names


def _read_capability(node: Node) -> tuple[int, int]:
    text = word_of(node)
    if trap := re.fullmatch(r"(\d+)\.(\d)0", text):
        raise Refused(f"a minor version has one digit; write {trap[1]}.{trap[2]}")
    match = re.fullmatch(r"([1-9]|1\d)(?:\.(\d))?", text) or re.fullmatch(r"sm_?(\d{1,2})(\d)", text)
    if not match:
        raise Refused(f"did you mean {text[:-1]}.{text[-1]}?" if re.fullmatch(r"\d{2,3}", text) else "")
    return int(match[1]), int(match[2] or 0)


def expand_gpus(node: Node) -> dict[str, Node]:
    """The long form of `gpus: all | none | 2 | [0, 2] | "0,2" | UUID`."""
    word = word_of(node) if isinstance(node.value, str) else ""
    if word in ("all", "none"):
        return {"count": Node("0" if word == "none" else word, node.place)}
    if not word.isdigit():
        return {"device_ids": node}
    refuse_leading_zero(word, node)
    if word == "0":
        raise Refused("this is ambiguous; write `gpus: [0]` for GPU 0, or `gpus: none`")
    if node.quoted:
        raise Refused(f"this is ambiguous; write `gpus: [{word}]` for that GPU, or `gpus: {word}` for that many")
    return {"count": node}


DEVICE_IDS = Kind(
    "nvidia-smi indices such as [0, 2], UUIDs or their prefixes, or MIG slices such as 1:0",
    _read_ids,
    list[int | str] | int | str,
)
EXCLUDED_IDS = Kind(DEVICE_IDS.allowed, lambda node: tuple(map(_read_id, items_of(node))), DEVICE_IDS.written_as)
NAMES = Kind("a word of the product name such as A100, or a list of them", _read_names, str | int | list[str | int])
CAPABILITY = Kind("a compute capability such as 8.0", _read_capability, float | str, lambda pair: "{}.{}".format(*pair))
