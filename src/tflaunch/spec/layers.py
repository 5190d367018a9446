"""A spec's layers (its file, a profile, overrides) and how they merge."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from tflaunch.protocol.errors import SpecError
from tflaunch.spec.document import Node, parse
from tflaunch.spec.kinds import suggest
from tflaunch.spec.model import Spec
from tflaunch.spec.section import Layer, read_layer, refusal

RIVAL_KEYS = {"count": "device_ids", "device_ids": "count"}


class Layers:
    def __init__(self) -> None:
        self.merged: Layer = {}
        self.places: dict[str, str] = {}

    def add(self, node: Node) -> None:
        layer = _read(node, self.places)
        gpus, earlier = layer.get("gpus") or {}, self.merged.get("gpus", {})
        for key, rival in RIVAL_KEYS.items():
            if gpus.get(key) is not None:
                earlier.pop(rival, None)
        self.merged = merge(self.merged, layer, keep_nulls=False)

    def add_document(self, document: Node, profile: str | None) -> None:
        """Add a whole spec and then one of its profiles. Every profile is checked, so a typo shows at once."""
        if not isinstance(document.value, dict):
            self.add(document)
            return
        # As in Compose, keys that start with x- only hold anchors.
        own = {key: node for key, node in document.value.items() if not key.startswith("x-")}
        profiles = _profiles(own.pop("profiles", None))
        for key in (key for key in own if key not in Spec.__struct_fields__):
            if "`profiles`" in (advice := suggest(key, [*Spec.__struct_fields__, "profiles"])):
                raise SpecError(f"{own[key].key_place}: {key}: unknown key", advice)
        self.add(Node(own, document.place))
        for node in profiles.values():
            _read(node, {})
        if profile is None:
            return
        if profile not in profiles:
            raise SpecError(
                f"{document.place}: profiles: there is no profile {profile!r}; found: {', '.join(profiles) or 'none'}",
                suggest(profile, profiles),
            )
        self.add(profiles[profile])


def profile_names(document: Node) -> list[str]:
    profiles = document.value.get("profiles") if isinstance(document.value, dict) else None
    return list(profiles.value) if profiles and isinstance(profiles.value, dict) else []


def merge(under: Layer, over: Layer, *, keep_nulls: bool) -> Layer:
    """Mappings merge, anything else replaces, and null unsets."""
    merged = dict(under)
    for key, value in over.items():
        if isinstance(value, dict):
            earlier = merged.get(key)
            # In a patch, null is a value: it removes that key from the rendered manifest.
            nulls = keep_nulls or key == "patch"
            merged[key] = merge(earlier if isinstance(earlier, dict) else {}, value, keep_nulls=nulls)
        elif value is None and not keep_nulls:
            merged.pop(key, None)
        else:
            merged[key] = value
    return merged


def _read(node: Node, places: dict[str, str]) -> Layer:
    layer = read_layer(Spec, node, "", places)
    if all((layer.get("gpus") or {}).get(key) is not None for key in RIVAL_KEYS):
        raise SpecError(f"{places['gpus.count']}: gpus: found both count and device_ids; allowed: one of the two")
    return layer


def _profiles(node: Node | None) -> dict[str, Node]:
    if node is None or node.is_null:
        return {}
    if not isinstance(node.value, dict):
        raise refusal(node, "profiles", "a mapping of names to partial specs")
    return {name: Node({}, body.place) if body.is_null else body for name, body in node.value.items()}


def gpus_override(text: str, source: str) -> Node:
    """The layer for `--gpus` or TFLAUNCH_GPUS: a short form, or Docker's `device=0,2` and `count=2`."""
    text = text.strip().strip("\"'")
    if re.fullmatch("[0-9]{1,9}", text):
        many = f"count={text} for that many" if int(text) else "none for no GPU"
        raise SpecError(f"{source}: {text} is ambiguous", f"write device={text} for that GPU, or {many}")
    if docker := re.fullmatch(r"(device|count)=(.*)", text, re.IGNORECASE):
        key = "count" if "count" in text.lower() or docker[2].lower() == "all" else "device_ids"
        return _nested(["gpus", key], Node(docker[2], source, quoted=True))
    return _nested(["gpus"], _value(text, source))


def set_override(assignment: str) -> Node:
    """The layer for `--set memory.limit=3GiB`."""
    path, equals, text = assignment.partition("=")
    if not equals:
        raise SpecError(f"--set: found {assignment!r}; allowed: KEY=VALUE, such as memory.limit=3GiB")
    keys = path.strip().split(".")
    # A variable's value is text, even when it looks like YAML.
    return _nested(keys, Node(text, "--set", not text) if keys[:-1] == ["env"] else _value(text, "--set"))


def command_override(words: tuple[str, ...]) -> Node:
    """The layer for `render TARGET -- train.py --epochs 5`."""
    place = "after --"
    if undecodable := [word for word in words if re.search("[\ud800-\udfff]", word)]:
        raise SpecError(f"{place}: {undecodable[0]!r} is not valid UTF-8, so it cannot be written to a manifest")
    return _nested(["deploy", "command"], Node([Node(word, place, quoted=True) for word in words], place))


def over_override(assignments: Sequence[str]) -> Node:
    """The layer for each `--over lr=0.1,0.01`."""
    grid: dict[str, Node] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise SpecError(f"--over: found {assignment[:80]!r}; allowed: NAME=VALUES, such as lr=0.1,0.01")
        if name.strip() in grid:
            raise SpecError(f"--over: {name} is given twice", f"list its values together: {name}=A,B")
        is_list = text.startswith("[")
        grid[name.strip()] = _value(text, "--over") if is_list else Node(text, "--over", quoted=True)
    return _nested(["sweep", "over"], Node(grid, "--over"))


def _value(text: str, source: str) -> Node:
    if text.startswith(("[", "{", '"', "'")):
        return parse(os.fsencode(text), source, numbered=False)
    return Node(text, source, quoted=not text)


def _nested(keys: list[str], node: Node) -> Node:
    for key in reversed(keys):
        node = Node({key: node}, node.place)
    return node
