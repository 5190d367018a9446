"""Kubernetes objects: a Job or a Deployment, with the Service, NetworkPolicy and claim template that it needs."""

from __future__ import annotations

import signal

from msgspec.structs import replace

from tflaunch.plan.cluster import DEFAULT_PORT
from tflaunch.protocol.errors import (
    BYSTANDER_STATUS,
    CommandNotFound,
    NotExecutable,
    Regression,
    SpecError,
    TimedOut,
    TryLater,
)
from tflaunch.render.documents import Document, filled, patched, to_yaml
from tflaunch.render.k8s.claim import needs_outputs_claim, outputs_claim_name
from tflaunch.render.k8s.dra import device_request
from tflaunch.render.k8s.pod import NAME_LABEL, pod_spec
from tflaunch.render.workload import CACHE, OUTPUTS, Workload
from tflaunch.spec.deploy_kinds import Volume

HOPELESS = [Regression.status, SpecError.status, TimedOut.status, NotExecutable.status, CommandNotFound.status]
# The GPU was busy, or someone deleted the pod.
WORTH_ANOTHER_TRY = [TryLater.status, 128 + signal.SIGTERM]
RETRIES_OF_EACH = 2


def render_k8s(job: Workload, *, dra: bool = False) -> str:
    if needs_outputs_claim(job):
        outputs = Volume(OUTPUTS, claim=outputs_claim_name(job))
        job.deploy = replace(job.deploy, volumes=(*job.deploy.volumes, outputs))
    return to_yaml(*k8s_objects(job, dra=dra))


def k8s_objects(job: Workload, *, dra: bool = False) -> list[Document]:
    """The Job or the Deployment comes last."""
    if job.spec.sweep.size:
        _settle_sweep(job)
    _check(job)
    deploy = job.deploy
    request = device_request(job) if (dra or deploy.k8s.dra) and job.gpus.count else None
    pod = {"metadata": {"labels": _own_pods(job) | deploy.k8s.labels}, "spec": pod_spec(job, claimed=bool(request))}
    if deploy.kind == "service":
        workload = _object(job, "apps/v1", "Deployment", _deployment(job) | {"template": pod})
    else:
        workload = _object(job, "batch/v1", "Job", _job(job) | {"template": pod})
    if deploy.k8s.queue:
        workload["metadata"]["labels"] = deploy.k8s.labels | {"kueue.x-k8s.io/queue-name": deploy.k8s.queue}
    objects = []
    if request:
        claim = {"spec": {"devices": {"requests": [request]}}}
        objects.append(_object(job, "resource.k8s.io/v1", "ResourceClaimTemplate", claim))
    if job.workers > 1 and deploy.k8s.network_policy:
        objects.append(_object(job, "networking.k8s.io/v1", "NetworkPolicy", _network_policy(job)))
    if job.workers > 1 or deploy.ports:
        objects.append(_object(job, "v1", "Service", _service(job)))
    return [*objects, patched(workload, deploy.k8s.patch)]


def _settle_sweep(job: Workload) -> None:
    sweep, way_out = job.spec.sweep, "or render without the sweep: --set sweep=null"
    if job.workers > 1:
        raise job.refusal("workers", "each trial of a sweep is one pod", f"give it several GPUs instead, {way_out}")
    if job.deploy.kind == "service":
        raise job.refusal("deploy.kind", "a sweep's trials must end", f"use `job`, {way_out}")
    job.host_names(job.name, sweep.size)
    if job.command:
        job.loaded.check_placeholders(job.command)
    if job.spec.gpus is None:
        job.change("gpus", count=1)
    if not (sweep.parallel or job.gpus.count or job.deploy.cpus):
        job.notice("sweep", f"all {sweep.size} trials start at once; limit that with sweep.parallel or deploy.cpus")


def _check(job: Workload) -> None:
    deploy, gpus = job.deploy, job.gpus
    if job.spec.gpus is None:
        raise job.refusal("gpus", "a pod gets only the GPUs that it asks for", "write `gpus: 1`, or `gpus: none`")
    if gpus.count and gpus.fallback == "cpu":
        raise job.refusal(
            "gpus.fallback",
            "a pod waits for its GPU, and never falls back",
            "remove this key; for a pod with no GPU, add --gpus none",
        )
    if job.gpus_each not in (0, 1) and (gpus.mig or any(entry.startswith("MIG") for entry in gpus.device_ids)):
        raise job.refusal("gpus", "a process can use only one MIG slice", "use `workers`, with one slice each")
    if (deploy.user or "").partition(":")[0] == "0":
        raise job.refusal("deploy.user", "the restricted Pod Security level forbids root", "use another UID")
    if NAME_LABEL in deploy.k8s.labels:
        raise job.refusal("deploy.k8s.labels", f"{NAME_LABEL} selects the job's pods", "set deploy.name instead")
    job.check_replicas()
    for volume in deploy.volumes:
        if not volume.claim:
            raise job.refusal(
                "deploy.volumes",
                f"{volume.path} is only a folder or volume of the host, which a restricted pod cannot mount",
                "add `claim: NAME` to it, or give each target a profile with its own volumes",
            )
    for key in job.keep_folders(deploy.volumes):
        path = CACHE if key == "runtime.cache" else OUTPUTS
        raise job.refusal(
            key,
            "this folder would be lost with the pod",
            f"add `{{claim: NAME, path: {path}}}` to deploy.volumes, or unset it with --set {key}=null",
        )


def _object(job: Workload, version: str, kind: str, spec: Document) -> Document:
    metadata = filled(name=job.name, namespace=job.deploy.k8s.namespace, labels=job.deploy.k8s.labels)
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def _own_pods(job: Workload) -> dict[str, str]:
    return {NAME_LABEL: job.name}


def _job(job: Workload) -> Document:
    sweep = job.spec.sweep
    # A worker can fail because its peer's node has died, so only one pod on its own is known to be at fault.
    retries = job.workers > 1 or {"backoffLimit", "backoffLimitPerIndex"} & set(job.deploy.k8s.patch.get("spec") or ())
    final = {"operator": "In", "values": HOPELESS} if retries else {"operator": "NotIn", "values": WORTH_ANOTHER_TRY}
    rules: list[Document] = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
        {"action": "FailIndex" if sweep.size else "FailJob", "onExitCodes": final},
    ]
    # A limit for each index: one trial must not end the others, and workers would use up a shared one together.
    each = {"backoffLimitPerIndex": RETRIES_OF_EACH}
    if sweep.size:
        trials = {"completionMode": "Indexed", "completions": sweep.size, "parallelism": job.pods_at_once}
        return trials | each | {"podFailurePolicy": {"rules": rules}}
    if job.workers == 1:
        return {"podFailurePolicy": {"rules": rules}}
    # When one worker is evicted or fails, its peers leave with this status. Only the one at fault should count.
    rules.append({"action": "Ignore", "onExitCodes": {"operator": "In", "values": [BYSTANDER_STATUS]}})
    indexed = {"completionMode": "Indexed", "completions": job.workers, "parallelism": job.workers}
    return indexed | each | {"maxFailedIndexes": 0, "podFailurePolicy": {"rules": rules}}


def _deployment(job: Workload) -> Document:
    replicas = job.deploy.replicas
    # A new pod would wait for the GPU, or the volume, that the old one still holds.
    spare = 0 if job.gpus.count or job.deploy.volumes else 1
    strategy: Document = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": spare, "maxUnavailable": 1 - spare}}
    return filled(
        replicas=replicas if "deploy.replicas" in job.loaded.places else None,
        strategy=strategy if spare or replicas > 1 else {"type": "Recreate"},
        selector={"matchLabels": _own_pods(job)},
    )


def _network_policy(job: Workload) -> Document:
    """TensorFlow's server runs any graph that it is sent, and asks nobody who they are."""
    own = {"matchLabels": _own_pods(job)}
    ports = [{"port": target} for target in dict.fromkeys(port.target for port in job.deploy.ports)]
    if {"port": DEFAULT_PORT} in ports:
        raise job.refusal(
            "deploy.ports",
            f"{DEFAULT_PORT} is the workers' own port, which must stay closed to other pods",
            "remove it, or set `deploy.k8s.network_policy: false`",
        )
    ingress = [{"from": [{"podSelector": own}]}, *([{"ports": ports}] if ports else [])]
    return {"podSelector": own, "policyTypes": ["Ingress"], "ingress": ingress}


def _service(job: Workload) -> Document:
    ports = [{"name": f"tcp-{p.published}", "port": p.published, "targetPort": p.target} for p in job.deploy.ports]
    # Workers must find each other before any of them is ready.
    headless = {"clusterIP": "None", "publishNotReadyAddresses": True} if job.workers > 1 else {}
    for port in (port for port in job.deploy.ports if headless and port.published != port.target):
        job.notice("deploy.ports", f"the workers' Service cannot map ports, so connect to {port.target} on each worker")
    return headless | filled(selector=_own_pods(job), ports=ports)
