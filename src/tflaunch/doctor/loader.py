"""Loading a CUDA library from where TensorFlow would, and asking for its version."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from tflaunch.doctor.isolation import NoAnswer, isolated
from tflaunch.protocol.cuda import REQUIRED_LIBRARIES

RTLD_DI_LINKMAP = 2


class Library(Struct, frozen=True):
    name: str
    # Its folder among the `nvidia` wheels.
    folder: str
    version_function: str
    # The oldest that TensorFlow's `and-cuda` extra accepts.
    oldest: tuple[int, ...]
    # The place values of a version that is packed into one number.
    packing: tuple[int, ...] = ()
    # What is lost without a library that TensorFlow can start without.
    needed_for: str = ""

    def in_wheel(self, site: str) -> Path:
        return Path(site, "nvidia", self.folder, "lib", self.name)


def _required(name: str, version_function: str, oldest: tuple[int, ...], packing: tuple[int, ...] = ()) -> Library:
    return Library(name, REQUIRED_LIBRARIES[name], version_function, oldest, packing)


LIBRARIES = (
    _required("libcudart.so.12", "cudaRuntimeGetVersion", (12, 5), packing=(1000, 10)),
    _required("libcublas.so.12", "cublasGetProperty", (12, 5)),
    _required("libcublasLt.so.12", "cublasLtGetProperty", (12, 5)),
    _required("libcufft.so.11", "cufftGetProperty", (11, 2)),
    _required("libcusolver.so.11", "cusolverGetProperty", (11, 6)),
    _required("libcusparse.so.12", "cusparseGetProperty", (12, 5)),
    _required("libcudnn.so.9", "cudnnGetProperty", (9, 10)),
    Library("libnccl.so.2", "nccl", "ncclGetVersion", (2, 30), (10000, 100, 1), "training on several GPUs"),
    Library("libcupti.so.12", "cuda_cupti", "cuptiGetVersion", (), (1,), "profiling, as by `run --trace`"),
)


class Loaded(Struct, frozen=True):
    path: str = ""
    version: tuple[int, ...] = ()
    failure: str = ""


class _LinkMap(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("name", ctypes.c_char_p))


def search_path(environ: Mapping[str, str]) -> list[Path]:
    return [Path(folder) for folder in environ.get("LD_LIBRARY_PATH", "").split(":") if folder]


def load(library: Library, site: str, environ: Mapping[str, str], timeout: float) -> Loaded | NoAnswer:
    # The loader's order: LD_LIBRARY_PATH, then TensorFlow's RUNPATH, which names the wheels, then the system's.
    candidates = [*(folder / library.name for folder in search_path(environ)), library.in_wheel(site)]
    path = next((os.path.abspath(path) for path in candidates if os.path.exists(path)), "")
    return isolated(lambda: _open(library, path), timeout)


def _open(library: Library, path: str) -> Loaded:
    try:
        opened = ctypes.CDLL(path or library.name)
    except OSError as error:
        return Loaded(path, failure=str(error))
    return Loaded(path or place_of(opened), _version(library, opened))


def place_of(opened: ctypes.CDLL) -> str:
    link_map = ctypes.POINTER(_LinkMap)()
    ctypes.CDLL("libdl.so.2").dlinfo(ctypes.c_void_p(opened._handle), RTLD_DI_LINKMAP, ctypes.byref(link_map))
    return os.fsdecode(link_map.contents.name)


def _version(library: Library, opened: ctypes.CDLL) -> tuple[int, ...]:
    function = getattr(opened, library.version_function, None)

    def ask(*which: int) -> int:
        answer = ctypes.c_int()
        return answer.value if function and function(*which, ctypes.byref(answer)) == 0 else 0

    if library.packing:
        parts, rest = [], ask()
        for place in library.packing:
            part, rest = divmod(rest, place)
            parts.append(part)
    else:
        parts = [ask(which) for which in range(3)]
    return tuple(parts) if any(parts) else ()
