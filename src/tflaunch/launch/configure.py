"""`tflaunch.configure()`: the launcher's work, done inside a process that is already running."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from typing import Any

import yaml

from tflaunch.cuda import libraries
from tflaunch.cuda.builds import read_build
from tflaunch.host.leases import HeldLease
from tflaunch.inside import start
from tflaunch.inside.compat.tensorflow import has_looked_for_devices
from tflaunch.launch.acquire import acquire
from tflaunch.launch.current import enter_project, load_current
from tflaunch.launch.environment import handoff_for, worker_variables
from tflaunch.launch.job import announce
from tflaunch.launch.supervise.meeting import meet, new_run, with_rank, with_seed
from tflaunch.plan.cluster import find_cluster
from tflaunch.plan.model import Plan
from tflaunch.protocol.errors import SpecError, UsageError
from tflaunch.protocol.handoff import read_handoff
from tflaunch.protocol.messages import say
from tflaunch.spec.document import parse
from tflaunch.spec.load import LoadedSpec, SpecOptions, load_spec
from tflaunch.spec.model import Spec

_applied: tuple[Spec, Plan, HeldLease | None] | None = None


def configure_process(source: str | os.PathLike[str] | Mapping[str, Any] | None, profile: str | None) -> Plan:
    global _applied
    loaded = _load(source, profile)
    spec = loaded.spec
    if _applied and _applied[0] == spec:  # A notebook's cell, run again.
        return _applied[1]
    if _applied or has_looked_for_devices():
        reason = "another spec is already applied" if _applied else "TensorFlow has already initialized its GPUs"
        raise UsageError(
            f"configure() was called too late: {reason}", "restart the kernel, and call configure() in the first cell"
        )
    enter_project(loaded, None)
    environ = dict(os.environ)
    cluster = find_cluster(loaded, environ)
    if spec.workers.count > 1 and not cluster:
        raise SpecError(f"{loaded.where('workers.count')}: configure() cannot start workers", "use `tflaunch run`")
    description = os.path.basename(sys.argv[0]) or "python"
    plan, lease, _ = acquire(loaded, environ, description, cluster, read_build(libraries.tensorflow_site()))

    handoff = handoff_for(spec, plan)._replace(raises=True)
    if outer := read_handoff(environ):
        handoff = handoff.within(outer).checked_for(outer)._replace(progress_dir=outer.progress_dir)
    else:
        _, run = meet(cluster, handoff, new_run())
        handoff = with_seed(with_rank(handoff, cluster), run.seed)
    announce(plan, loaded, quiet=handoff.quiet)
    if not outer and (spec.checkpoint.dir or spec.report.dir or spec.report.expect or spec.report.baseline):
        say("warning: `checkpoint` and `report` need `tflaunch run`, and do nothing here")
    if spec.timeout.is_set:
        say("warning: `timeout` needs `tflaunch run`, and ends nothing here")
    os.environ.update(worker_variables(plan, handoff, cluster, lease, environ))
    _applied = spec, plan, lease
    start.adopt(start.JOB, handoff)
    return plan


def _load(source: str | os.PathLike[str] | Mapping[str, Any] | None, profile: str | None) -> LoadedSpec:
    if not isinstance(source, Mapping):
        return load_current(SpecOptions(None if source is None else os.fspath(source), profile))
    plain = json.loads(json.dumps(dict(source), default=str))
    text = yaml.safe_dump(plain, sort_keys=False)
    return load_spec(
        SpecOptions(None, profile, document=parse(text.encode(), "configure()", numbered=False)), os.environ
    )
