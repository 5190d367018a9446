"""Looking at a test machine's jobs through the real command."""

import json
from pathlib import Path


def listed(m, **options):
    return {job["name"]: job for job in json.loads(m.tflaunch("jobs", "--json", check=True, **options).stdout)}


def stop_all(m):
    if names := [name for name, job in listed(m).items() if job["state"] in ("running", "waiting")]:
        m.tflaunch("stop", "--grace", "0", *names)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
