"""How often `run --baseline` raises an alarm: for a job that is unchanged, and for one that is half as fast."""

import shutil

from tests.support import Machine

RERUNS = 20
# Twice the rows in a step are twice the work.
JOB = """
import sys
import keras, numpy as np
rows = int(sys.argv[1])
x = np.random.normal(size=(24 * rows, 512)).astype("float32")
model = keras.Sequential([keras.Input((512,)), *(keras.layers.Dense(512, "relu") for _ in range(2))])
model.compile("sgd", "mse")
model.fit(x, x, batch_size=rows, epochs=5, verbose=0)
"""


def alarms(scratch):
    machine = Machine(scratch, None, None)
    machine.write("job.py", JOB)
    machine.write("devices.yaml", "{runtime: {seed: 0}, report: {dir: out, tolerance: {metrics: any, memory: any}}}")
    machine.tflaunch("run", "job.py", 512, check=True)
    shutil.copy(machine.dir / "out/run.json", machine.dir / "baseline.json")
    statuses = {512: [], 1024: []}
    for _ in range(RERUNS):
        for rows, seen in statuses.items():
            seen.append(machine.tflaunch("run", "--baseline=baseline.json", "job.py", rows).returncode)
    for title, seen, wanted in (("unchanged", statuses[512], 0), ("twice the work a step", statuses[1024], 65)):
        verdict = "met" if set(seen) == {wanted} else "MISSED"
        print(f"{title}: {seen.count(65)} alarms in {RERUNS} runs; all with status {wanted}: {verdict}")
