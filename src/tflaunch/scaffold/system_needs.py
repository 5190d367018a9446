"""The Debian packages that well-known Python packages cannot be compiled or used without."""

from __future__ import annotations

import re

from tflaunch.scaffold.declared import Declared

OPENGL = ("libgl1", "libglib2.0-0")
COMPILER = ("build-essential", "python3-dev")
NEEDED_BY = {
    **dict.fromkeys(("opencv-python", "opencv-contrib-python", "imgaug", "mediapipe"), OPENGL),
    **dict.fromkeys(("ffmpeg-python", "pydub"), ("ffmpeg",)),
    **dict.fromkeys(("graphviz", "pydot"), ("graphviz",)),
    "dlib": (*COMPILER, "cmake"),
    "psycopg2": (*COMPILER, "libpq-dev"),
    "lightgbm": ("libgomp1",),
    "pytesseract": ("tesseract-ocr",),
}


def system_needs(found: Declared) -> dict[str, tuple[str, ...]]:
    """By the package, or the file, that needs them."""
    texts = {path: text for path, text in found.texts.items() if path != found.lock}
    named = set(re.findall(r"[a-z][\w-]*", " ".join(texts.values()).lower().replace("_", "-")))
    named.update(re.findall(r'(?m)^(?:name = )?"([\w-]+)"(?:$|: \{)', found.texts[found.lock] if found.lock else ""))
    compiled = {str(path): COMPILER for path, text in texts.items() if "ext_modules" in text}
    return {name: packages for name, packages in NEEDED_BY.items() if name in named} | compiled
