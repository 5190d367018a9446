"""The build's step that reads the project: `python -m tflaunch.render.dependencies PROJECT LISTS [--base]`."""

import sys
from pathlib import Path

from tflaunch.protocol.errors import TflaunchError
from tflaunch.protocol.messages import report_error
from tflaunch.render.dependencies.find import find_dependencies
from tflaunch.render.dependencies.layers import write_lists
from tflaunch.render.dependencies.versions import choose

if __name__ == "__main__":
    project, lists, *on_own_base = sys.argv[1:]
    try:
        found = find_dependencies(Path(project))
        write_lists(found, None if on_own_base else choose(found, ["{}.{}".format(*sys.version_info)]), Path(lists))
    except TflaunchError as error:
        report_error(error)
        sys.exit(error.status)
