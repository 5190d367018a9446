"""Installs one layer of the image: packages, less what nothing uses, with their bytecode.

install.py locked LOCK [PREFIX...]   the lock's packages, or those whose names start with a prefix
install.py reader                    what tflaunch needs to read the project
install.py tensorflow                tensorflow.txt or, if that is empty, cpu.lock
install.py cuda PREFIX...            those of the CUDA wheels that this TensorFlow needs
install.py base                      tensorflow.txt, unless the user's base image has a TensorFlow that fits it
install.py system                    system.txt, with apt
install.py app                       the lists in app/, beside the installed TensorFlow
install.py tflaunch                  tflaunch's wheel
install.py code                      the project's own packages, which stay in /app

tflaunch.render.dependencies writes the lists.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from importlib import metadata
from pathlib import Path

SITE = Path(sysconfig.get_path("platlib"))
KEEP_EVERYTHING = os.environ.get("KEEP_EVERYTHING", "").lower() not in ("", "0", "false", "no")
# In the locked TensorFlow, no library that stays links any of these or holds its name. Others keep them.
UNUSED_PACKAGES = ("nvidia-curand", "nvidia-nvshmem")
UNUSED_LIBRARIES = (
    "tensorflow/compiler/tf2xla/ops/_xla_ops.so",
    "nvidia/cusolver/lib/libcusolverMg.*",
    "nvidia/cuda_nvrtc/lib/*.alt.*",
)
# The one header that stays: it says which GPUs this TensorFlow was built for.
BUILD_CONFIG = SITE / "tensorflow/include/external/local_config_cuda/cuda/cuda/cuda_config.h"
# Each of these would overwrite another's files.
BUILDS = ("tensorflow", "tensorflow-cpu", "tensorflow-gpu", "tf-nightly", "tf-nightly-cpu")
# Bytecode records its source's time, so a fixed one makes two builds alike.
SOURCE_TIME = 1_700_000_000
COMPILERS = 4


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def pip_install(requirements: str, *options: str) -> None:
    listing = Path("layer.txt")
    listing.write_text(requirements)
    run(sys.executable, "-m", "pip", "install", "--no-compile", "-r", listing, *options)
    listing.unlink()


def apt_install(*packages: str) -> None:
    run("apt-get", "update")
    run("env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-y", "--no-install-recommends", *packages)
    run("sh", "-c", "apt-get clean && rm -rf /var/lib/apt/lists/*")


def name_of(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


def installed() -> dict[str, str]:
    return {name_of(each.name): each.version for each in reversed(list(metadata.distributions())) if each.name}


def installed_build() -> str:
    return next(filter(installed().__contains__, BUILDS), "")


def install_locked(lock: str, *prefixes: str) -> None:
    entries = re.split(r"\n(?=\w)", Path(lock).read_text())
    left_out = () if KEEP_EVERYTHING else UNUSED_PACKAGES
    wanted = [entry for entry in entries if entry.startswith(prefixes or "") and not entry.startswith(left_out)]
    pip_install("\n".join(wanted), "--require-hashes", "--no-deps")


def install_reader() -> None:
    install_locked("cpu.lock", "msgspec", "packaging", "pyyaml")
    if not importlib.util.find_spec("tomllib"):
        pip_install("tomli")


def install_tensorflow() -> None:
    if wanted := Path("tensorflow.txt").read_text():
        # A hashed file names TensorFlow's dependencies too, and the app's layer checks their hashes.
        pip_install(wanted, *["--no-deps"] * ("--hash" in wanted))
    else:
        install_locked("cpu.lock")
    if KEEP_EVERYTHING:
        return
    config = BUILD_CONFIG.read_bytes() if BUILD_CONFIG.exists() else None
    remove("clang", "tensorflow/include")
    if config:
        BUILD_CONFIG.parent.mkdir(parents=True)
        BUILD_CONFIG.write_bytes(config)
    if not wanted:
        remove(*UNUSED_LIBRARIES)
        strip_symbols()


def install_cuda(*prefixes: str) -> None:
    if Path("tensorflow.txt").read_text():
        lines = Path("cuda.txt").read_text().splitlines()
        options = [line for line in lines if line.startswith("-")]
        wheels = cuda_wheels(metadata.requires("tensorflow") or [], Path("cuda.lock").read_text(), lines)
        for wheel in (wheel for wheel in wheels if name_of(wheel).startswith(prefixes)):
            pip_install("\n".join([*options, wheel]), "--no-deps")
    else:
        install_locked("cuda.lock", *prefixes)
        if not KEEP_EVERYTHING:
            remove(*UNUSED_LIBRARIES)
    register_cuda()


def cuda_wheels(required: list[str], lock: str, pinned: list[str]) -> list[str]:
    """NVIDIA's wheels in TensorFlow's and-cuda extra. 2.15.0 lists TensorRT too, which is not on the public index."""
    lines = [re.sub(r"[() ]", "", line.partition(";")[0]) for line in required if re.search("and.cuda", line)]
    wheels = {name_of(line): line for line in lines if line.startswith("nvidia-")}
    # Where TensorFlow gives a range, the lock's version keeps builds alike, and cuDNN working on older GPUs.
    for name, version in re.findall(r"(?m)^(nvidia-\S+)==(\S+)", lock):
        if name in wheels and "==" not in wheels[name]:
            wheels[name] += f",<={version}"
    return list((wheels | {name_of(line): line for line in pinned if not line.startswith("-")}).values())


def install_on_base() -> None:
    wanted = Path("tensorflow.txt").read_text()
    if build := installed_build():
        # Whichever build the project names, it is the image's that must fit.
        install_beside_tensorflow(re.sub(r"(?m)^\w[\w.-]*(\[.*?\])?", build, wanted), "--no-deps")
    else:
        pip_install(wanted)
        register_cuda()


def install_system() -> None:
    if packages := Path("system.txt").read_text().split():
        try:
            apt_install(*packages)
        except (subprocess.CalledProcessError, FileNotFoundError):
            sys.exit(f"apt cannot install {' '.join(packages)}.\n  fix: correct deploy.system_packages in devices.yaml")


def install_app() -> None:
    os.chdir("app")
    if hashed := Path("hashed.txt").read_text():
        pip_install(hashed, "--require-hashes", "--no-deps")
    install_beside_tensorflow("-r requirements.txt\n-c constraints.txt")


def held_for(build: str, versions: dict[str, str]) -> list[str]:
    held = [f"{name}=={version}" for name, version in versions.items() if re.fullmatch(r"nvidia-.*-cu12", name)]
    # Before 2.15, TensorFlow cannot be imported beside NumPy 2, and most of its wheels don't say so.
    if re.match(r"2\.1[0-4]\.", versions[build]):
        held.append("numpy<2")
    return [*held, *(f"{name}<0" for name in BUILDS if name != build)]


def install_beside_tensorflow(requirements: str, *options: str) -> None:
    build, versions = installed_build(), installed()
    Path("held.txt").write_text("\n".join(held_for(build, versions)))
    try:
        pip_install(f"{requirements}\n{build}=={versions[build]}\n-c held.txt", *options)
    except subprocess.CalledProcessError:
        sys.exit(
            f"The project's dependencies cannot be installed beside {build} {versions[build]} on Python "
            f"{sys.version.split()[0]}; pip gives the reason above.\n  fix: loosen what conflicts, or pin the "
            "TensorFlow that they need. If a pin has no wheel for this Python, change the Dockerfile's ARG BASE, or "
            "add build-essential and python3-dev to deploy.system_packages to compile it"
        )


def install_tflaunch() -> None:
    pip_install(f"./{max(Path().glob('tflaunch-*.whl'))}", "--no-deps")


def install_code() -> None:
    packages = [line.split(" ", 1) for line in Path("code.txt").read_text().splitlines()]
    os.chdir("app")
    # The image has no .git for a version to be read from.
    os.environ.setdefault("SETUPTOOLS_SCM_PRETEND_VERSION", "0.0.0")
    # Editable, so that a folder mounted over /app is what runs.
    with own_folders_hidden() if packages else nullcontext():
        for known in (path for option, path in packages if option == "--no-deps"):
            # Debian's Python has later fixes without their version numbers.
            pip_install("", "--no-deps", "--ignore-requires-python", "--editable", f"/app/{known}")
        if editable := [f"--editable=/app/{path}" for option, path in packages if option != "--no-deps"]:
            install_beside_tensorflow("-r requirements.txt\n-c constraints.txt", *editable)
    if Path("/app/src").is_dir() and not Path("/app/src/__init__.py").exists():
        (SITE / "app-src.pth").write_text("/app/src\n")


@contextmanager
def own_folders_hidden() -> Iterator[None]:
    """setuptools would take the folders that tflaunch adds for packages, and refuse to choose among them."""
    folders = [
        path for path in (Path("/app/outputs"), Path("/app/k8s")) if path.is_dir() and not any(path.glob("*.py"))
    ]
    for path in folders:
        run("mv", path, path.with_name(f".{path.name}.hidden"))
    yield
    for path in folders:
        run("mv", path.with_name(f".{path.name}.hidden"), path)


def remove(*patterns: str) -> None:
    for path in (path for pattern in patterns for path in SITE.glob(pattern)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def strip_symbols() -> None:
    """Drop the tables that only a debugger reads; the loader has its own."""
    apt_install("binutils")
    run("strip", "--strip-unneeded", *SITE.glob("tensorflow/libtensorflow_*.so.2"))
    run("apt-get", "purge", "-y", "--auto-remove", "binutils")


def register_cuda() -> None:
    """TensorFlow's own search path misses NVRTC and nvJitLink, which cuDNN and cuFFT load by name."""
    folders = sorted(SITE.glob("nvidia/*/lib"))
    Path("/etc/ld.so.conf.d/cuda-wheels.conf").write_text("".join(f"{folder}\n" for folder in folders))
    run("ldconfig")
    # Some older releases look for ptxas only on PATH.
    ptxas, link = SITE / "nvidia/cuda_nvcc/bin/ptxas", Path(sys.executable).with_name("ptxas")
    if ptxas.exists() and not link.exists():
        link.symlink_to(ptxas)


def compile_new_sources(since: float) -> None:
    # Touching only new files keeps earlier layers' files out of this one.
    new = [path for path in SITE.rglob("*.py") if not os.path.exists(importlib.util.cache_from_source(str(path)))]
    new = [path for path in new if path.lstat().st_ctime >= since]
    for path in new:
        os.utime(path, (SOURCE_TIME, SOURCE_TIME))
    # Bytecode can depend on what its process compiled before, so each gets a fixed share, not the next free file.
    with ThreadPoolExecutor(COMPILERS) as pool:
        list(pool.map(compile_in_order, (sorted(new)[share::COMPILERS] for share in range(COMPILERS))))


def compile_in_order(paths: list[Path]) -> None:
    # A few packages ship sources that don't compile; pip passes over those too.
    command = [sys.executable, "-m", "compileall", "-qq", "-i", "-"]
    subprocess.run(command, input=b"\n".join(map(bytes, paths)), env=os.environ | {"PYTHONHASHSEED": "0"})


STEPS: dict[str, Callable[..., None]] = {
    "locked": install_locked,
    "reader": install_reader,
    "tensorflow": install_tensorflow,
    "cuda": install_cuda,
    "base": install_on_base,
    "system": install_system,
    "app": install_app,
    "tflaunch": install_tflaunch,
    "code": install_code,
}


def main(step: str, *arguments: str) -> None:
    # A file's times come from a coarser clock.
    started = time.time() - 1
    os.chdir(Path(__file__).parent)
    STEPS[step](*arguments)
    compile_new_sources(started)


if __name__ == "__main__":
    main(*sys.argv[1:])
