"""A pin on TensorFlow that the build does not read, and that the image would silently go against."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from tflaunch.protocol.errors import SpecError
from tflaunch.render.dependencies.find import MAIN_FILE, OTHER_FILES, matching
from tflaunch.render.dependencies.model import Dependencies
from tflaunch.render.dependencies.packages import METADATA_FILES
from tflaunch.render.dependencies.versions import BUILDS, Choice, allows

SEARCHED = (*OTHER_FILES, *METADATA_FILES, "constraints*.txt", "*.lock", "Pipfile", "*env*.y*ml", "conda*.y*ml")
OTHER_SYSTEM = re.compile(r"(?i)(?<![a-z])(mac(os)?|osx|win(dows)?)(?![a-z])")
PIN = re.compile(
    r"""(?<![\w.-])tensorflow(?:[-_][cg]pu)?(?:\[[^]]*\])?
    (?: "?\s*[=:]\s*(?:\{[^}]*?version"?\s*[=:]\s*)?["']  # Pipfile and its lock
      | "\s+version\ =\ "                                 # uv's, Poetry's and PDM's locks
      | (?=\ *[<>=~!])                                    # not the "TensorFlow 2.0" of a description
    )
    (?P<bounds>(?:\ *[<>=~!]*\ *\d+(?:\.[\d*]+)+\ *,?)+)
    (?P<other_system>;.*==\s*["'](?:darwin|win))?""",
    re.VERBOSE | re.IGNORECASE,
)


def check_no_unread_pin(found: Dependencies, choice: Choice) -> None:
    builds = found.named(BUILDS, choice.python)
    if not allows(builds, "==2.999"):
        return
    # Those that were read and don't hold are for another Python or system.
    read = [entry.requirement.specifier for entry in (*found.requirements, *found.constraints) if entry.name in BUILDS]
    for name, pin in _pins(found):
        if pin not in read and choice.tensorflow not in pin and allows(builds, str(pin)):
            listing = next((path for path in found.files_read if path.suffix in (".txt", ".in")), MAIN_FILE)
            raise SpecError(
                f"{name} asks for tensorflow{pin} where the build doesn't read it, "
                f"so the image would get TensorFlow {choice.tensorflow}",
                f"add the line `tensorflow{pin}`, or the version that you want, to {listing}",
            )


def _pins(found: Dependencies) -> Iterator[tuple[str, SpecifierSet]]:
    for path in sorted({*matching(found.root, SEARCHED), *found.files_read}):
        text = ""
        # The build has no use for a file that cannot be read.
        with contextlib.suppress(SpecError):
            text = "" if OTHER_SYSTEM.search(path.name) else Dependencies(found.root).read(path)
        for pin in PIN.finditer(re.sub(r"#.*", "", text)):
            # conda's `=2.15` takes any 2.15.
            bounds = re.sub(r"^=?(\d+\.\d+)(\.\*)?$", r"==\1.*", pin["bounds"].replace(" ", ""))
            bounds = re.sub(r"^=?(?=\d)", "==", bounds)
            with contextlib.suppress(InvalidSpecifier):
                yield from [] if pin["other_system"] else [(str(path), SpecifierSet(bounds))]
