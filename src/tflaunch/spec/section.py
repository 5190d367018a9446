"""Sections of the spec: reading one against its declared keys, and writing it back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, get_args

from msgspec import Struct, structs

from tflaunch.protocol.errors import SpecError
from tflaunch.spec.document import Node
from tflaunch.spec.kinds import Kind, Refused, suggest

Layer = dict[str, Any]
S = TypeVar("S", bound="Section")


class ShortForm(Struct, frozen=True):
    """How a section may be written when it is not a mapping."""

    expand: Callable[[Node], dict[str, Node]]
    written_as: Any


class Section(Struct, frozen=True):
    """A mapping whose keys are annotated `Annotated[type, Kind or Section, help]`."""

    short_form: ClassVar[ShortForm | None] = None


@functools.cache
def keys_of(section: type[Section]) -> dict[str, tuple[Kind | type[Section], str]]:
    return {
        key: get_args(hint)[1:] for key, hint in section.__annotations__.items() if key in section.__struct_fields__
    }


def refusal(node: Node, path: str, allowed: str, advice: str = "") -> SpecError:
    return SpecError(f"{node.place}: {path or 'the spec'}: found {node.describe()}; allowed: {allowed}", advice)


def read_layer(section: type[Section], node: Node, path: str, places: dict[str, str]) -> Layer:
    """The checked values under `node`, with None for a key that it unsets. Notes each key's place in `places`."""
    keys = keys_of(section)
    layer: Layer = {}
    for key, child in _entries(section, node, path).items():
        child_path = f"{path}.{key}" if path else key
        places[child_path] = child.key_place or child.place
        if key not in keys:
            raise SpecError(
                f"{places[child_path]}: {child_path[:80]}: unknown key; allowed: {', '.join(keys)}",
                _advice_for_unknown(key, section),
            )
        kind = keys[key][0]
        if child.is_null:
            layer[key] = None
        elif isinstance(kind, Kind):
            try:
                layer[key] = kind.read(child)
            except Refused as refused:
                raise refusal(refused.node or child, child_path, kind.allowed, refused.advice) from None
        else:
            layer[key] = read_layer(kind, child, child_path, places)
    return layer


def _entries(section: type[Section], node: Node, path: str) -> dict[str, Node]:
    if isinstance(node.value, dict):
        return node.value
    advice = "put a space after each colon" if isinstance(node.value, str) and ":" in node.value else ""
    if section.short_form:
        try:
            return section.short_form.expand(node)
        except Refused as refused:
            advice = refused.advice
    raise refusal(node, path, f"a mapping with the keys {', '.join(keys_of(section))}", advice)


def _advice_for_unknown(key: str, section: type[Section]) -> str:
    if ":" in key:
        return "put a space after the colon"
    for name, (kind, _) in keys_of(section).items():
        if not isinstance(kind, Kind) and key in keys_of(kind):
            return f"did you mean `{name}.{key}`? Indent it under `{name}:`"
    return suggest(key, keys_of(section))


def build(section: type[S], layer: Layer) -> S:
    values = {}
    for key, value in layer.items():
        kind = keys_of(section)[key][0]
        if value is not None:
            values[key] = value if isinstance(kind, Kind) else build(kind, value)
    return section(**values)


def read_item(section: type[S], node: Node, path: str) -> S:
    """One item of a list. No later layer can add to it, so it may have keys without a default."""
    layer = read_layer(section, node, path, {})
    if missing := [key.name for key in structs.fields(section) if key.required and layer.get(key.name) is None]:
        raise Refused(f"add `{missing[0]}`", node)
    return build(section, layer)


def item_as_document(item: Section) -> dict[str, Any]:
    kinds = {key: kind for key, (kind, _) in keys_of(type(item)).items() if isinstance(kind, Kind)}
    return {key: kind.write(value) for key, kind in kinds.items() if (value := getattr(item, key))}


def as_document(section: Section) -> dict[str, Any]:
    """The keys that differ from their defaults, as plain data that reads back as the same section."""
    document = {}
    defaults = type(section)()
    for key, (kind, _) in keys_of(type(section)).items():
        value = getattr(section, key)
        if value != getattr(defaults, key):
            document[key] = kind.write(value) if isinstance(kind, Kind) else as_document(value)
    return document
