"""Each card, and what this build of TensorFlow does on it."""

from __future__ import annotations

from collections.abc import Iterator

from tflaunch.doctor.facts import Facts
from tflaunch.doctor.finding import Finding, error, note, ok, unchecked, warning
from tflaunch.host.model import Gpu
from tflaunch.protocol.compatibility import CUDNN_THAT_DROPPED_VOLTA, TURING
from tflaunch.protocol.messages import counted, dotted

NEARLY_FULL_MIB = 1024


def check_cards(facts: Facts) -> Iterator[Finding]:
    if not facts.host.gpus:
        yield unchecked("cards", "the cards: none can be seen")
    for gpu in facts.host.gpus:
        if gpu.fault:
            yield error(gpu.fault.code, f"{gpu.title}: {gpu.fault.cause}", gpu.fault.fix.replace("INDEX", gpu.label))
        else:
            yield _check_build(gpu, facts)
            yield from _check_state(gpu)


def _check_build(gpu: Gpu, facts: Facts) -> Finding:
    capability = gpu.capability
    if not capability:
        return unchecked("capability", f"{gpu.title}: the driver does not give its compute capability")
    subject = f"{gpu.title}, capability {gpu.compute_capability}"
    build = facts.build
    if not (targets := build.machine_code + build.ptx):
        return ok("card", subject)
    native = max((built for built in targets if built[0] == capability[0] and built <= capability), default=None)
    if not native:
        return _check_jit(subject, facts)
    if facts.environ.get("CUDA_FORCE_PTX_JIT") == "1":
        ptx = min(build.ptx or (max(targets),))
        cause = f"{subject}: CUDA_FORCE_PTX_JIT=1 discards the machine code, and the PTX is for {dotted(ptx)}"
        return (error if capability < ptx else warning)("jit_forced", cause, "unset CUDA_FORCE_PTX_JIT")
    runs = f"{subject}: runs TensorFlow's machine code for {dotted(native)}"
    if capability >= TURING or build.suffixes.get("cudnn") != str(CUDNN_THAT_DROPPED_VOLTA[0]):
        return ok("card", runs)
    pin = "`pip install nvidia-cudnn-cu12==9.10.2.21`"
    cudnn = facts.version_of("cudnn")
    if cudnn >= CUDNN_THAT_DROPPED_VOLTA:
        cause = f"{subject}: cuDNN {dotted(cudnn)} dropped cards before {dotted(TURING)}, so convolutions fail"
        return error("cudnn_dropped_card", cause, f"go back to the last release that has them: {pin}")
    return note("card_needs_old_cudnn", f"{runs}, and needs cuDNN 9.10, the last that supports it", f"keep to {pin}")


def _check_jit(subject: str, facts: Facts) -> Finding:
    cause = f"{subject}: TensorFlow has no machine code for it, so the driver compiles its kernels from PTX"
    if facts.environ.get("CUDA_DISABLE_PTX_JIT") == "1":
        return error("jit_disabled", f"{cause}, which CUDA_DISABLE_PTX_JIT=1 forbids", "unset CUDA_DISABLE_PTX_JIT")
    if facts.environ.get("CUDA_CACHE_DISABLE") == "1":
        return warning(
            "jit_uncached", f"{cause}, at every start under CUDA_CACHE_DISABLE=1", "unset CUDA_CACHE_DISABLE"
        )
    if cache := facts.loaded.spec.runtime.cache or facts.environ.get("CUDA_CACHE_PATH"):
        return note("jit_cached", f"{cause}; the first run is slow, and later ones read {cache}")
    return warning(
        "jit_needed",
        f"{cause}, which can take 30 minutes",
        "keep the result between runs with `runtime: {cache: DIR}`, on a volume in a container",
    )


def _check_state(gpu: Gpu) -> Iterator[Finding]:
    if gpu.mig_enabled and not gpu.slices:
        yield warning(
            "mig_without_slices",
            f"{gpu.title} is in MIG mode with no slices, so CUDA skips it",
            f"make some with `sudo nvidia-smi mig -i {gpu.label} -cgi PROFILE -C`, "
            f"or leave MIG mode with `sudo nvidia-smi -i {gpu.label} -mig 0`",
        )
    elif gpu.slices:
        profiles = ", ".join(part.mig_profile or "unknown" for part in gpu.slices)
        yield note("mig", f"{gpu.title} has {counted(len(gpu.slices), 'MIG slice')} ({profiles}); a process uses one")
    if gpu.compute_mode == "exclusive_process":
        yield note(
            "exclusive_process",
            f"{gpu.title} is in exclusive-process mode, so a second process on it fails",
            f"to share it, run `sudo nvidia-smi -i {gpu.label} -c DEFAULT`",
        )
    if gpu.memory_free_mib is not None and gpu.memory_free_mib < NEARLY_FULL_MIB:
        yield warning(
            "card_full",
            f"{gpu.title} has only {gpu.memory_free_mib} MiB free, so a job there runs out of memory",
            "`tflaunch devices` and `nvidia-smi` show who holds it; `gpus: {min_free_memory: 4GiB}` avoids full cards",
        )
