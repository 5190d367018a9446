"""The JSON Schema of the spec, made from the declarations that the reader uses."""

from __future__ import annotations

from typing import Any

import msgspec

from tflaunch.spec.kinds import Kind
from tflaunch.spec.model import Spec
from tflaunch.spec.section import Section, ShortForm, keys_of


def json_schema() -> dict[str, Any]:
    layer = _mapping(Spec)
    profiles = {
        "description": "Named sets of overrides, chosen with --profile.",
        "type": ["object", "null"],
        "additionalProperties": {"anyOf": [{"$ref": "#/$defs/profile"}, {"type": "null"}]},
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "tflaunch device spec",
        **layer,
        "type": ["object", "null"],
        "properties": layer["properties"] | {"profiles": profiles},
        "patternProperties": {"^x-": {}},
        "$defs": {"profile": layer},
    }


def _mapping(section: type[Section]) -> dict[str, Any]:
    properties = {
        key: {"description": help_text, "anyOf": [*_forms(kind), {"type": "null"}]}
        for key, (kind, help_text) in keys_of(section).items()
    }
    required = [key.name for key in msgspec.structs.fields(section) if key.required]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _forms(form: Any) -> list[dict[str, Any]]:
    """`form` is a Kind, a Section, a type, a ready schema, or `[form]` for one or a list of them."""
    if isinstance(form, Kind | ShortForm):
        return _forms(form.written_as)
    if isinstance(form, list):
        return [{"type": "array", "items": {"anyOf": _forms(form[0])}}, *_forms(form[0])]
    if isinstance(form, type(Section)):
        return [_mapping(form), *(_forms(form.short_form) if form.short_form else [])]
    return [form if isinstance(form, dict) else msgspec.json.schema(form)]
