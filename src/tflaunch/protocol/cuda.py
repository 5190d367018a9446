"""Whether the CUDA libraries that TensorFlow needs are there. Without one of them it silently uses the CPU."""

from __future__ import annotations

import os

from tflaunch.protocol.errors import GpuUnavailable

DRIVER_LIBRARY = "libcuda.so.1"
# TensorFlow lists no GPU unless each of these opens. The value is its folder among the `nvidia` wheels.
REQUIRED_LIBRARIES = {
    "libcudart.so.12": "cuda_runtime",
    "libcublas.so.12": "cublas",
    "libcublasLt.so.12": "cublas",
    "libcufft.so.11": "cufft",
    "libcusolver.so.11": "cusolver",
    "libcusparse.so.12": "cusparse",
    "libcudnn.so.9": "cudnn",
}
INSTALL_FIX = "install the CUDA wheels: `pip install '.[cuda]'` in tflaunch's folder, or use the GPU image"
CUINIT_FAULTS = {
    3: ("CUDA was started before this process was forked", "use the `spawn` start method, or fork before using a GPU"),
    34: (f"{DRIVER_LIBRARY} is the toolkit's stub, not the driver", "take the `stubs` folder off LD_LIBRARY_PATH"),
    46: ("the card is busy in exclusive-process mode", "wait for its process, or run `nvidia-smi -c DEFAULT`"),
    100: ("CUDA sees no card, though NVML does", "check that /dev/nvidia* are present and readable"),
    802: ("the NVSwitch fabric is not ready", "start nvidia-fabricmanager, of the same version as the driver"),
    803: (f"{DRIVER_LIBRARY} does not match the kernel module", "reboot, or remove the stray copy of that library"),
    804: ("CUDA's forward-compatibility library cannot drive this card", "remove the cuda-compat package"),
    999: ("CUDA fails with 'unknown error'", "reload the module: `sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm`"),
}


def tensorflow_site() -> str | None:
    """The folder that TensorFlow is installed in, found without importing it."""
    from importlib.machinery import PathFinder

    spec = PathFinder.find_spec("tensorflow")
    return os.path.dirname(os.path.dirname(spec.origin)) if spec and spec.origin else None


def installed_versions(site: str) -> dict[str, str]:
    """The distributions in a folder, by the names of their metadata folders, which is far quicker than reading them."""
    names = (name.rpartition(".")[0] for name in os.listdir(site) if name.endswith(".dist-info"))
    return {name.lower().replace("_", "-"): version for name, _, version in (n.partition("-") for n in names)}


def wheel_path(site: str, library: str) -> str | None:
    path = os.path.join(site, "nvidia", REQUIRED_LIBRARIES[library], "lib", library)
    return path if os.path.exists(path) else None


def load_error(library: str) -> str | None:
    import ctypes

    try:
        ctypes.CDLL(library)
    except OSError as error:
        return str(error)
    return None


def library_problem(site: str | None, *, open_wheels: bool = False) -> GpuUnavailable | None:
    """What keeps the TensorFlow in `site` from the GPUs. Opening the wheels' libraries is slow, so it is optional."""
    if error := load_error(DRIVER_LIBRARY):
        return GpuUnavailable(
            f"NVML lists GPUs, but the driver's {DRIVER_LIBRARY} does not load ({error})",
            "in a container, request the capabilities `[gpu]` alone, or set "
            "NVIDIA_DRIVER_CAPABILITIES=compute,utility; on a host, reinstall the driver",
        )
    if site is None:
        return None
    versions = installed_versions(site)
    if "tensorflow-cpu" in versions:
        return GpuUnavailable("this TensorFlow is the tensorflow-cpu build", f"uninstall it, and {INSTALL_FIX}")
    errors = {}
    for library in REQUIRED_LIBRARIES:
        path = wheel_path(site, library)
        if (open_wheels or not path) and (error := load_error(path or library)):
            errors[library] = error
    if not errors:
        return None
    return GpuUnavailable(f"TensorFlow cannot load {', '.join(errors)} ({next(iter(errors.values()))})", INSTALL_FIX)


def start_problem() -> GpuUnavailable | None:
    """What CUDA says when it is started. This fixes the visible cards, and a child forked afterwards has none."""
    import ctypes

    code = ctypes.CDLL(DRIVER_LIBRARY).cuInit(0)
    if not code:
        return None
    cause, fix = CUINIT_FAULTS.get(code, ("CUDA does not start", "run `nvidia-smi`, and check `dmesg`"))
    return GpuUnavailable(f"{cause} (cuInit: error {code})", fix)
