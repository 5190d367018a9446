"""Arms tflaunch in an interpreter where it is not installed. This folder is on the PYTHONPATH of every job.

Any Python at all may read this file, so it keeps to syntax that all of them know.
"""

import os
import sys

OLDEST_PYTHON = (3, 8)
boot = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != boot]
sys.path_importer_cache.pop(boot, None)

if sys.version_info < OLDEST_PYTHON:
    sys.stderr.write("tflaunch: " + sys.executable + " is older than Python 3.8: it gets only the GPUs and growth\n")
elif "TFLAUNCH_PLAN" in os.environ and "tflaunch.inside.start" not in sys.modules:
    import importlib.util

    # By path, so that the launcher's other packages stay off this interpreter's import path.
    package = os.path.join(os.path.dirname(os.path.dirname(boot)), "__init__.py")
    spec = importlib.util.spec_from_file_location("tflaunch", package)
    assert spec and spec.loader
    sys.modules["tflaunch"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["tflaunch"])
    importlib.import_module("tflaunch.inside.start").arm()

# Give way to the sitecustomize that this one hides. If there is none, `site` expects exactly this ImportError.
this = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
