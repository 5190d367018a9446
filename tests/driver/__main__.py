"""`make test-driver`: ask this machine's driver and a simulated copy of it the same questions, and print what differs.

It needs no TensorFlow, opens no context on any GPU, and keeps its leases in a folder of its own.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import simulator

ROOT = Path(__file__).parent.parent.parent


def ask(module, environ):
    done = subprocess.run(
        [sys.executable, "-m", f"tests.driver.{module}"], cwd=ROOT, env=environ, stdout=subprocess.PIPE
    )
    if done.returncode:
        sys.exit(2)
    return json.loads(done.stdout)


def main(scratch):
    real = {name: value for name, value in os.environ.items() if not name.startswith(("CUDA_", "TFLAUNCH_"))}
    real |= {"PYTHONPATH": str(ROOT / "src"), "TFLAUNCH_LEASE_DIR": str(scratch / "leases")}
    machine = ask("describe", real)
    (scratch / "host.txt").write_text("".join(f"{line}\n" for line in machine["lines"]))
    simulated = {name: value for name, value in real.items() if not name.startswith("FAKEGPU_")} | {
        "LD_LIBRARY_PATH": str(simulator.build(scratch / "driver")),
        "FAKEGPU_HOST": str(scratch / "host.txt"),
        "FAKEGPU_DRIVER": machine["driver"],
    }
    print(f"Driver {machine['driver']}, simulated as:", *machine["lines"], sep="\n  ", flush=True)
    theirs, ours = ask("questions", real), ask("questions", simulated)
    questions = theirs | ours
    differing = [question for question in questions if theirs.get(question) != ours.get(question)]
    for question in differing:
        print(f"\n{question}\n  driver:    {theirs.get(question)}\n  simulator: {ours.get(question)}")
    print(f"\n{len(differing)} of {len(questions)} answers differ.")
    return bool(differing)


with tempfile.TemporaryDirectory() as folder:
    sys.exit(main(Path(folder)))
