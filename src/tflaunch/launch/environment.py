"""The environment of one worker: the plan's variables, and what arms tflaunch inside its Python processes."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from tflaunch.host.leases import HeldLease, inherited_tokens
from tflaunch.plan.cluster import Cluster
from tflaunch.plan.model import Plan
from tflaunch.protocol.files import expand_path
from tflaunch.protocol.handoff import PLAN_VARIABLE, VISIBLE_VARIABLE, Handoff
from tflaunch.protocol.messages import debug
from tflaunch.spec.model import Spec

BOOT_FOLDER = str(Path(__file__).parent.parent / "inside" / "boot")


def handoff_for(spec: Spec, plan: Plan, worker: int = 0) -> Handoff:
    gpus, runtime = plan.gpus_of(worker), spec.runtime
    return Handoff(
        uuids=[gpu.uuid for gpu in gpus],
        totals_mib={gpu.uuid: gpu.memory_total_mib for gpu in gpus if gpu.memory_total_mib},
        limits_mib={gpu.uuid: gpu.limit_mib for gpu in gpus if gpu.limit_mib},
        split=plan.memory.split,
        growth=plan.memory.growth,
        pieces=spec.memory.microbatch if isinstance(spec.memory.microbatch, int) else 0,
        booking=os.urandom(8).hex() if any(gpu.booked_mib for gpu in gpus) else None,
        wait_s=spec.gpus.wait if spec.gpus else 0.0,
        launcher=sys.executable,
        repeats_fits=worker > 0,
        stall_s=spec.timeout.stall,
        fallback_to_cpu=bool(spec.gpus and spec.gpus.fallback == "cpu"),
        exclusive=bool(spec.gpus and spec.gpus.exclusive),
        idle=bool(spec.gpus and spec.gpus.idle),
        strategy=plan.strategy,
        strategy_named=spec.strategy.kind != "auto",
        scope=spec.strategy.scope,
        all_reduce=spec.strategy.all_reduce,
        batch_norm=spec.strategy.batch_norm,
        precision=plan.precision,
        deterministic=runtime.deterministic,
        seed=runtime.seed,
        threads=plan.threads,
        cpu_devices=runtime.cpu_devices,
        soft_placement=runtime.soft_placement,
        log_placement=runtime.log_placement,
        cache_dir=runtime.cache and expand_path(runtime.cache),
        hardware=" ".join([plan.driver_version or "", *sorted({gpu.name for gpu in gpus})]),
        driver_version=plan.driver_version or "",
        capabilities={gpu.uuid: gpu.compute_capability for gpu in gpus if gpu.compute_capability},
        cautions=tuple({gpu.caution for gpu in gpus if gpu.caution}),
        peer_timeout=spec.workers.timeout,
    )


def with_boot_folder(environ: Mapping[str, str]) -> str:
    """The PYTHONPATH that starts tflaunch in an interpreter where it is not installed."""
    paths = environ.get("PYTHONPATH", "")
    return paths if BOOT_FOLDER in paths.split(os.pathsep) else os.pathsep.join(filter(None, [BOOT_FOLDER, paths]))


def worker_variables(
    plan: Plan, handoff: Handoff, cluster: Cluster | None, lease: HeldLease | None, environ: Mapping[str, str]
) -> dict[str, str]:
    """The variables to lay over `environ`."""
    variables = plan.env | {VISIBLE_VARIABLE: ",".join(handoff.uuids), PLAN_VARIABLE: handoff.encode()}
    inherited = {**environ, **plan.env}
    variables["PYTHONPATH"] = with_boot_folder(inherited)
    if handoff.shared_seed is not None and "PYTHONHASHSEED" not in inherited:
        # A vocabulary built from a set would otherwise come out in another order in each process.
        variables["PYTHONHASHSEED"] = str(handoff.shared_seed)
    if lease:
        variables["TFLAUNCH_LEASE"] = ",".join([*inherited_tokens(environ), lease.token])
    if cluster:
        variables["TF_CONFIG"] = cluster.tf_config
        # gRPC would send the workers' traffic to http_proxy.
        direct = inherited.get("no_grpc_proxy") or inherited.get("no_proxy")
        hosts = dict.fromkeys(peer.rpartition(":")[0].strip("[]") for peer in cluster.peers)
        variables["no_grpc_proxy"] = ",".join(filter(None, [direct, *hosts]))
    # The spec's `env` may hold secrets, so only the names are logged.
    debug(f"worker {handoff.rank} gets the variables {', '.join(variables)}; its plan is {handoff.encode()}")
    return variables
