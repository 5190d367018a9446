"""TensorFlow, and the CUDA libraries that it loads."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from tflaunch.doctor.facts import Facts
from tflaunch.doctor.finding import Finding, dotted, error, note, ok, unchecked, warning
from tflaunch.doctor.isolation import NoAnswer, isolated
from tflaunch.doctor.loader import Library, Loaded, search_path
from tflaunch.protocol import cuda
from tflaunch.protocol.releases import TENSORFLOW

KNOWN_RELEASE = dotted(TENSORFLOW.newest)


def check_tensorflow(facts: Facts) -> Iterator[Finding]:
    if not (site := facts.site):
        yield unchecked("tensorflow", "TensorFlow: this Python has none", "run doctor where the job runs, too")
        return
    versions = cuda.installed_versions(site)
    version = versions.get("tensorflow") or versions.get("tensorflow-cpu") or "of an unknown version"
    if "tensorflow-cpu" in versions and facts.cards:
        problem = isolated(lambda: cuda.library_problem(site), facts.timeout)
        if problem and not isinstance(problem, NoAnswer):
            yield error("cpu_build", problem.cause, problem.fix)
    elif facts.cards and not _built_with_cuda(site):
        fix = "install the `tensorflow` wheel for x86-64 Linux, or use the GPU image"
        yield error("built_without_cuda", f"the TensorFlow in {site} was built without CUDA", fix)
    elif version.startswith(f"{KNOWN_RELEASE}."):
        yield ok("tensorflow", f"TensorFlow {version} in {site}")
    else:
        cause = f"TensorFlow {version} is in {site}, and tflaunch and these checks are made for {KNOWN_RELEASE}"
        yield warning("other_tensorflow", cause, f"`pip install 'tensorflow=={KNOWN_RELEASE}.*'`")
    if (backend := facts.environ.get("KERAS_BACKEND") or "tensorflow") != "tensorflow":
        cause = f"KERAS_BACKEND={backend}, so Keras models do not run on TensorFlow, and only the choice of cards holds"
        yield warning("other_backend", cause, "unset KERAS_BACKEND")


def _built_with_cuda(site: str) -> bool:
    build_info = Path(site, "tensorflow/python/platform/build_info.py")
    return not build_info.exists() or "('is_cuda_build', False)" not in build_info.read_text()


def check_libraries(facts: Facts) -> Iterator[Finding]:
    if not facts.site:
        yield unchecked("libraries", "the CUDA libraries: they come with TensorFlow")
        return
    missing = []
    for library, found in facts.libraries.items():
        if isinstance(found, NoAnswer):
            fix = f"remove the damaged copy from LD_LIBRARY_PATH, or re{cuda.INSTALL_FIX}"
            yield error("library_crashes", f"loading {library.name} {found.what}", fix)
        elif not found.failure:
            yield _check_version(library, found, facts.site)
        elif not found.failure.startswith(f"{library.name}: cannot open"):
            yield _why_broken(library, found)
        elif other := _other_release(library, facts.site, facts):
            yield error(
                "library_other_release", f"TensorFlow needs {library.name}, and found {other}", cuda.INSTALL_FIX
            )
        else:
            missing.append(library)
    yield from _report_missing(missing, facts)


def _check_version(library: Library, found: Loaded, site: str) -> Finding:
    subject = f"{library.name} {dotted(found.version) or '(no version given)'} at {found.path}"
    wheel = library.in_wheel(site)
    hides_wheel = wheel.exists() and not wheel.samefile(found.path)
    unhide = f"take {Path(found.path).parent} off LD_LIBRARY_PATH, so that the wheel's is used"
    if found.version and found.version < library.oldest:
        # TensorFlow compares cuDNN's version itself, and refuses an older one.
        return (error if library.folder == "cudnn" else warning)(
            "library_too_old",
            f"{subject} is older than {dotted(library.oldest)}, which TensorFlow needs",
            unhide if hides_wheel else cuda.INSTALL_FIX,
        )
    if hides_wheel:
        return note("library_hides_wheel", f"{subject} is loaded in place of {wheel}", f"if it misbehaves, {unhide}")
    return ok("library", subject)


def _why_broken(library: Library, found: Loaded) -> Finding:
    cause = f"TensorFlow cannot load {library.name} ({found.failure})"
    if "cannot open shared object file: No such file" in found.failure:
        needed = found.failure.partition(":")[0]
        return error("library_dependency", cause, f"it needs {needed}; {cuda.INSTALL_FIX}")
    if "undefined symbol" in found.failure or "version `" in found.failure:
        fix = (
            "libraries of different releases are mixed; take the system's CUDA off LD_LIBRARY_PATH, and use the wheels"
        )
        return error("library_mixed", cause, fix)
    return error("library_damaged", cause, f"delete {found.path or 'that file'}, and re{cuda.INSTALL_FIX}")


def _other_release(library: Library, site: str, facts: Facts) -> Path | None:
    pattern = library.name.rpartition(".")[0] + ".[0-9]*"
    folders = [*search_path(facts.environ), *sorted(Path(site).glob("nvidia/*/lib"))]
    others = (path for folder in folders for path in sorted(folder.glob(pattern)))
    needed = facts.cards and not library.needed_for
    return next((path for path in others if not path.name.startswith(library.name)), None) if needed else None


def _report_missing(missing: list[Library], facts: Facts) -> Iterator[Finding]:
    if required := ", ".join(library.name for library in missing if not library.needed_for):
        cause = f"TensorFlow cannot load {required}, and so would use the CPU"
        yield (error if facts.cards else note)("library_missing", cause, cuda.INSTALL_FIX)
        return
    for library in missing:
        level = warning if library.folder == "nccl" and len(facts.cards) > 1 else note
        cause = f"{library.name} is missing, which is needed for {library.needed_for}"
        yield level("optional_library_missing", cause, cuda.INSTALL_FIX)
