"""This installation of tflaunch as a wheel, since no package index has one."""

from __future__ import annotations

import base64
import hashlib
import io
import re
import zipfile
from importlib import metadata
from pathlib import Path

from tflaunch.protocol.version import __version__

PACKAGE = Path(__file__).parent.parent
TEMPLATE = PACKAGE / "template"
WHEEL_NAME = f"tflaunch-{__version__}-py3-none-any.whl"
WHEEL_INFO = "Wheel-Version: 1.0\nGenerator: tflaunch\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def own_wheel() -> bytes:
    paths = [path for path in sorted(PACKAGE.rglob("*")) if path.is_file() and "__pycache__" not in path.parts]
    files = {str(p.relative_to(PACKAGE.parent)): p.read_bytes() for p in [*paths, PACKAGE.with_suffix(".pth")]}
    info, installed = f"tflaunch-{__version__}.dist-info", metadata.distribution("tflaunch")
    files |= {f"{info}/{name}": (installed.read_text(name) or "").encode() for name in ("METADATA", "entry_points.txt")}
    # An editable install keeps the version that it had when it was installed.
    version = f"Version: {__version__}".encode()
    files[f"{info}/METADATA"] = re.sub(rb"(?m)^Version: .*", version, files[f"{info}/METADATA"], count=1)
    files[f"{info}/WHEEL"] = WHEEL_INFO.encode()
    record = "".join(f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            # A ZipInfo has a fixed date, so the same source gives the same bytes.
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
