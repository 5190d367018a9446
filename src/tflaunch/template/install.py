"""Installs one layer of the image: packages, less what nothing uses, with their bytecode.

install.py locked LOCK [PREFIX...]   the lock's packages, or those whose names start with a prefix
install.py app                       requirements.txt, beside the locked TensorFlow
install.py tflaunch                  tflaunch's wheel
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

SITE = Path(sysconfig.get_path("platlib"))
KEEP_EVERYTHING = os.environ.get("KEEP_EVERYTHING", "").lower() not in ("", "0", "false", "no")
# No library that stays links any of these or holds its name.
UNUSED_PACKAGES = ("nvidia-curand", "nvidia-nvshmem")
UNUSED_FILES = (
    "clang",
    "tensorflow/include",
    "tensorflow/compiler/tf2xla/ops/_xla_ops.so",
    "nvidia/cusolver/lib/libcusolverMg.*",
    "nvidia/cuda_nvrtc/lib/*.alt.*",
)
# Each of these would overwrite the locked TensorFlow's files.
OTHER_BUILDS = ("tensorflow-cpu", "tensorflow-gpu", "tf-nightly", "tf-nightly-cpu")
# Bytecode records its source's time, so a fixed one makes two builds alike.
SOURCE_TIME = 1_700_000_000
COMPILERS = 4


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def pip_install(requirements: str, *options: str) -> None:
    # Beside requirements.txt, so that its `-r` lines still resolve.
    listing = Path("layer.txt")
    listing.write_text(requirements)
    run("pip", "install", "--no-compile", "-r", listing, *options)
    listing.unlink()


def install_locked(lock: str, *prefixes: str) -> None:
    entries = re.split(r"\n(?=\w)", Path(lock).read_text())
    left_out = () if KEEP_EVERYTHING else UNUSED_PACKAGES
    wanted = [entry for entry in entries if entry.startswith(prefixes or "") and not entry.startswith(left_out)]
    pip_install("\n".join(wanted), "--require-hashes", "--no-deps")


def install_app() -> None:
    if Path("app.lock").exists():
        install_locked("app.lock")
    held = [f"{d.name}=={d.version}" for d in metadata.distributions() if re.match(r"tensorflow$|nvidia.*cu12", d.name)]
    Path("held.txt").write_text("\n".join([*held, *(f"{name}<0" for name in OTHER_BUILDS)]))
    data = Path("requirements.txt").read_bytes()
    # PowerShell's `pip freeze > requirements.txt` writes UTF-16.
    text = data.decode("utf-16" if data.startswith(b"\xff\xfe") else "utf-8-sig")
    # The image has its own CUDA wheels, and tflaunch is on no package index.
    text = re.sub(r"(?im)^(tensorflow)\s*\[and.cuda\]", r"\1", text)
    text = re.sub(r"(?im)^tflaunch(?![\w.-]).*", "", text)
    # A hashed file already names every package, and pip would refuse one more without a hash.
    also = [] if "--hash" in text else ["tensorflow", "--constraint", "held.txt"]
    version = metadata.version("tensorflow")
    try:
        pip_install(text, *also)
    except subprocess.CalledProcessError:
        fits = False
    else:
        fits = metadata.version("tensorflow") == version
    if not fits:
        sys.exit(
            f"requirements.txt cannot be installed beside the image's TensorFlow {version}; pip gives the reason above."
            f"\n  fix: remove tensorflow, {', '.join(OTHER_BUILDS[:2])} and nvidia-* from it, and loosen what conflicts"
        )


def install_tflaunch() -> None:
    pip_install(f"./{max(Path().glob('tflaunch-*.whl'))}", "--no-deps")
    if subprocess.run(["pip", "check"]).returncode:
        sys.exit("requirements.txt replaced a library that TensorFlow or tflaunch needs.\n  fix: loosen the pin above")


def remove_unused() -> None:
    for path in (path for pattern in UNUSED_FILES for path in SITE.glob(pattern)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def strip_symbols() -> None:
    """Drop the tables that only a debugger reads; the loader has its own."""
    run("apt-get", "update")
    run("apt-get", "install", "-y", "--no-install-recommends", "binutils")
    run("strip", "--strip-unneeded", *SITE.glob("tensorflow/libtensorflow_*.so.2"))
    run("apt-get", "purge", "-y", "--auto-remove", "binutils")
    run("sh", "-c", "apt-get clean && rm -rf /var/lib/apt/lists/*")


def register_cuda() -> None:
    """TensorFlow's own search path misses NVRTC and nvJitLink, which cuDNN and cuFFT load by name."""
    folders = sorted(SITE.glob("nvidia/*/lib"))
    Path("/etc/ld.so.conf.d/cuda-wheels.conf").write_text("".join(f"{folder}\n" for folder in folders))
    run("ldconfig")


def compile_new_sources() -> None:
    # Touching only new files keeps earlier layers' files out of this one.
    new = [path for path in SITE.rglob("*.py") if not os.path.exists(importlib.util.cache_from_source(str(path)))]
    for path in new:
        os.utime(path, (SOURCE_TIME, SOURCE_TIME))
    # Bytecode can depend on what its process compiled before, so each gets a fixed share, not the next free file.
    with ThreadPoolExecutor(COMPILERS) as pool:
        list(pool.map(compile_in_order, (sorted(new)[share::COMPILERS] for share in range(COMPILERS))))


def compile_in_order(paths: list[Path]) -> None:
    # A few packages ship sources that don't compile; pip passes over those too.
    command = [sys.executable, "-m", "compileall", "-qq", "-i", "-"]
    subprocess.run(command, input=b"\n".join(map(bytes, paths)), env=os.environ | {"PYTHONHASHSEED": "0"})


def main(step: str, *arguments: str) -> None:
    had_tensorflow = (SITE / "tensorflow").exists()
    steps = {"locked": lambda: install_locked(*arguments), "app": install_app, "tflaunch": install_tflaunch}
    steps[step]()
    if step == "locked" and not KEEP_EVERYTHING:
        remove_unused()
        if not had_tensorflow:
            strip_symbols()
    if step == "locked" and (SITE / "nvidia").exists():
        register_cuda()
    compile_new_sources()


if __name__ == "__main__":
    main(*sys.argv[1:])
