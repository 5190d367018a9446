"""Plain data and arrays in one zip file, with no pickle: reading one runs no code.

`state.json` holds the data. Each array stands there as {"array": MEMBER, "dtype": NAME, "shape": [...]}, and the
member holds its raw bytes. Tuples, dicts and NumPy's scalars are tagged likewise, so they come back as they were.
"""

from __future__ import annotations

import io
import json
import zipfile
from typing import IO, Any

import numpy as np

INDEX = "state.json"


def is_plain(value: object, depth: int = 0) -> bool:
    if isinstance(value, (np.ndarray, np.generic)):
        return not value.dtype.hasobject and not value.dtype.fields
    if depth > 16:  # It may contain itself.
        return False
    if isinstance(value, dict):
        return all(is_plain(part, depth + 1) for pair in value.items() for part in pair)
    if isinstance(value, list) or type(value) is tuple:
        return all(is_plain(part, depth + 1) for part in value)
    return value is None or type(value) in (bool, int, float, str)


def write(file: IO[bytes], data: object) -> None:
    with zipfile.ZipFile(file, "w") as archive:

        def encode(value: object) -> object:
            if isinstance(value, (np.ndarray, np.generic)):
                member = f"arrays/{len(archive.filelist)}"
                archive.writestr(member, value.tobytes())
                dtype = value.dtype.name if value.dtype.kind in "Vf" else value.dtype.str
                tag = "array" if isinstance(value, np.ndarray) else "scalar"
                return {tag: member, "dtype": dtype, "shape": value.shape}
            if isinstance(value, dict):
                return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
            if isinstance(value, tuple):
                return {"tuple": [encode(item) for item in value]}
            return [encode(item) for item in value] if isinstance(value, list) else value

        archive.writestr(INDEX, json.dumps(encode(data)))


def read(file: IO[bytes], *, arrays: bool = True) -> Any:
    with zipfile.ZipFile(file) as archive:

        def decode(tagged: dict[str, Any]) -> object:
            if "dict" in tagged:
                return dict(tagged["dict"])
            if "tuple" in tagged:
                return tuple(tagged["tuple"])
            if not arrays:
                return None
            data = bytearray(archive.read(tagged.get("array") or tagged["scalar"]))
            array = np.frombuffer(data, tagged["dtype"]).reshape(tagged["shape"])
            return array if "array" in tagged else array[()]

        return json.loads(archive.read(INDEX), object_hook=decode)


def to_bytes(data: object) -> bytes:
    buffer = io.BytesIO()
    write(buffer, data)
    return buffer.getvalue()


def from_bytes(data: bytes) -> Any:
    return read(io.BytesIO(data))
