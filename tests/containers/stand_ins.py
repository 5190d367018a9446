"""Stand-ins for other people's images, which hold Python and TensorFlow but no tflaunch."""

import json
import os
import subprocess
import tempfile

from tests.containers.engine import BASE, HOME, run
from tests.versions.environments import python_of

# Where NVIDIA's images have the CUDA libraries. A test mounts the simulated ones there.
CUDA_FOLDER = "/usr/local/cuda/lib64"
PREFIX = "/opt/python"


def with_tensorflow(engine, release):
    """The base image, with that environment under PREFIX and not on PATH. It is kept between runs."""
    prefix = python_of(release).parent.parent
    tag = f"stand-in-tensorflow-{release}:{next(prefix.glob('.made-*')).name.removeprefix('.made-')}"
    if engine.docker("image", "inspect", tag, check=False).returncode:
        engine.import_base()
        # Real images hold bytecode. Without it, every container would compile TensorFlow.
        run(python_of(release), "-c", "import tensorflow, keras", env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""})
        container = engine.docker("create", BASE, "true").stdout.strip()
        with tempfile.TemporaryDirectory(dir=HOME) as scratch:
            engine.docker("cp", f"{container}:/", f"{scratch}/root")
            engine.docker("rm", container)
            # One stream, as `docker cp` and `docker commit` would each write its 2 GB.
            rename = f"--transform=s,^{prefix.name},.{PREFIX},S"
            pack = ["tar", "--create", rename, "-C", f"{scratch}/root", ".", "-C", prefix.parent, prefix.name]
            libraries = f"ENV LD_LIBRARY_PATH={CUDA_FOLDER}:/usr/local/nvidia/lib64"
            with subprocess.Popen(pack, stdout=subprocess.PIPE) as tar:
                engine.docker("import", "--change", libraries, "-", tag, stdin=tar.stdout, timeout=900)
            assert tar.returncode == 0
    return tag


def derive(engine, base, folder, *changes, entrypoint=None, files=None):
    """An image with these Dockerfile lines and programs added. `folder` is for scratch."""
    folder.mkdir()
    for path, text in (files or {}).items():
        file = folder / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o755)
    if (folder / "app").exists():
        (folder / "app").chmod(0o777)  # As in the real image. The copy would replace its mode.
    changes += (f"ENTRYPOINT {json.dumps(entrypoint)}",) if entrypoint else ()
    container = engine.docker("create", base, "true").stdout.strip()
    engine.docker("cp", f"{folder}/.", f"{container}:/")
    tag = f"stand-in:{folder.name}"
    engine.docker("commit", *(word for change in changes for word in ("--change", change)), container, tag)
    engine.docker("rm", container)
    return tag
