"""Pinned packages, in the standard form that every tool exports: the entries of a pylock.toml."""

from __future__ import annotations

import copy
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec.toml
from packaging.markers import Marker
from packaging.utils import canonicalize_name
from packaging.version import Version

from tflaunch.protocol.errors import SpecError
from tflaunch.scaffold.requirement_files import without_comments

Pin = dict[str, Any]
Pins = dict[str, Pin]
Hashes = dict[tuple[str, Version], set[str]]
FILE_NAME = "pylock.toml"


def read_pins(text: str, markers: Mapping[str, Any]) -> Pins:
    """The entries that hold where `markers` do, by name."""
    document = msgspec.toml.decode(text, type=dict[str, Any])
    if "lock-version" not in document:
        raise SpecError(f"{FILE_NAME} has no lock-version", "write it again with the tool that made it")
    groups = {*markers.get("dependency_groups", ()), *document.get("default-groups", ())}
    environment = {"extras": set(), **markers, "dependency_groups": groups}

    def holds(marker: str | None) -> bool:
        return not marker or Marker(marker).evaluate(environment, "lock_file")

    if (environments := document.get("environments")) and not any(map(holds, environments)):
        raise SpecError(f"the lock is only for {' or '.join(environments)}", "lock it for the image's Python on Linux")
    entries = [pin for pin in document.get("packages", ()) if holds(pin.pop("marker", None))]
    return {canonicalize_name(pin["name"]): pin for pin in entries}


def write_pins(folder: Path, pins: Iterable[Pin]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    document = {"lock-version": "1.0", "created-by": "tflaunch", "packages": list(pins)}
    (folder / FILE_NAME).write_bytes(msgspec.toml.encode(document))


def files_of(pin: Pin) -> Iterator[dict[str, Any]]:
    yield from filter(None, [pin.get("archive"), pin.get("sdist"), *pin.get("wheels", ())])


def local_path(file: dict[str, Any]) -> str | None:
    url = file.get("url", "")
    return file.get("path") or (unquote(url.removeprefix("file://")) if url.startswith("file:") else None)


def write_layer(folder: Path, pins: Iterable[Pin], root: Path, options: Iterable[str]) -> None:
    """A folder that holds all that installing these takes, since the project's code comes in a later layer."""
    copies = copy.deepcopy(list(pins))
    folder.mkdir(parents=True, exist_ok=True)
    for file in (file for pin in copies for file in files_of(pin)):
        if path := local_path(file):
            file.pop("url", None)
            file["path"] = Path(shutil.copy(root / path, folder)).name
    write_pins(folder, copies)
    (folder / "options.txt").write_text("".join(f"{option}\n" for option in options))


def versions_in(text: str) -> dict[str, str]:
    """The exact versions in a requirements file."""
    return {canonicalize_name(name): version for name, version in re.findall(r"(?m)^([\w.-]+)==([\w.+!]+)", text)}


def hashes_in(texts: Iterable[str]) -> Hashes:
    hashes: Hashes = {}
    for line in (line for text in texts for line in without_comments(text).splitlines() if "--hash" in line):
        if pinned := re.match(r"([\w.-]+)\s*(?:\[.*?\])?\s*===?\s*(\d[\w.+!]*\w|\d)(?![\w.*])", line):
            key = canonicalize_name(pinned[1]), Version(pinned[2])
            hashes.setdefault(key, set()).update(re.findall(r"--hash[= ]\w+:(\w+)", line))
    return hashes


def keep_hashed_files(pins: Pins, hashes: Hashes) -> None:
    """uv's resolver takes no notice of the hashes in a requirements file. Its installer checks those that stay here."""
    for name, pin in pins.items():
        if not (allowed := hashes.get((name, Version(pin.get("version", "0"))))):
            continue
        kept = [file for file in files_of(pin) if allowed.intersection(file.get("hashes", {}).values())]
        if not kept:
            raise SpecError(f"no file of {name} {pin['version']} has a hash that the project lists", "renew its hashes")
        pins[name] = {key: value for key, value in pin.items() if key not in ("archive", "sdist") or value in kept}
        if wheels := [wheel for wheel in pins[name].pop("wheels", ()) if wheel in kept]:
            pins[name]["wheels"] = wheels
