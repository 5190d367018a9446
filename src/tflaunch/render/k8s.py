"""Kubernetes objects: a Job or a Deployment, with the Service and the claim template that it needs."""

from __future__ import annotations

from tflaunch.protocol.errors import CommandNotFound, NotExecutable, SpecError, TryLater
from tflaunch.render.documents import Document, filled, patched, to_yaml
from tflaunch.render.dra import device_request
from tflaunch.render.placement import GPU, gpu_limit, node_affinity
from tflaunch.render.workload import CACHE, IMAGE_USER, OUTPUTS, Workload, spec_text

NAME_LABEL = "app.kubernetes.io/name"
HOPELESS = [SpecError.status, NotExecutable.status, CommandNotFound.status]


def render_k8s(job: Workload, *, dra: bool = False) -> str:
    _check(job)
    deploy = job.deploy
    request = device_request(job) if dra and job.gpus.count else None
    pod = {"metadata": {"labels": {NAME_LABEL: deploy.name}}, "spec": _pod(job, claimed=bool(request))}
    if deploy.kind == "service":
        # A rolling update would wait for the card that the old pod still holds.
        body = {"strategy": {"type": "Recreate"}, "selector": {"matchLabels": {NAME_LABEL: deploy.name}}}
        workload = _object(job, "apps/v1", "Deployment", body | {"template": pod})
    else:
        workload = _object(job, "batch/v1", "Job", _job(job) | {"template": pod})
    if deploy.k8s.queue:
        workload["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": deploy.k8s.queue}
    objects = []
    if request:
        claim = {"spec": {"devices": {"requests": [request]}}}
        objects.append(_object(job, "resource.k8s.io/v1", "ResourceClaimTemplate", claim))
    if job.workers > 1 or deploy.ports:
        objects.append(_object(job, "v1", "Service", _service(job)))
    return to_yaml(*objects, patched(workload, deploy.k8s.patch))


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
    for volume in deploy.volumes:
        if not volume.claim:
            raise job.refusal(
                "deploy.volumes",
                f"{volume.path} is only a folder of the host, which a restricted pod cannot mount",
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
    metadata = filled(name=job.deploy.name, namespace=job.deploy.k8s.namespace)
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def _job(job: Workload) -> Document:
    rules: list[Document] = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": HOPELESS}},
    ]
    if job.workers == 1:
        return {"podFailurePolicy": {"rules": rules}}
    # When one worker is preempted or fails, its peers leave with this status. Only the one at fault should count.
    rules.append({"action": "Ignore", "onExitCodes": {"operator": "In", "values": [TryLater.status]}})
    indexed = {"completionMode": "Indexed", "completions": job.workers, "parallelism": job.workers}
    return indexed | {"podFailurePolicy": {"rules": rules}}


def _service(job: Workload) -> Document:
    ports = [{"name": f"tcp-{p.published}", "port": p.published, "targetPort": p.target} for p in job.deploy.ports]
    # Workers must find each other before any of them is ready.
    headless = {"clusterIP": "None", "publishNotReadyAddresses": True} if job.workers > 1 else {}
    return headless | filled(selector={NAME_LABEL: job.deploy.name}, ports=ports)


def _pod(job: Workload, *, claimed: bool) -> Document:
    deploy, k8s, has_gpus = job.deploy, job.deploy.k8s, bool(job.gpus.count)
    counted = has_gpus and not claimed
    container = _container(job, gpu_limit(job) if counted else {}, claimed)
    user, _, group = (deploy.user or str(IMAGE_USER)).partition(":")
    # Two volumes of one claim would hang the pod, so each claim is one volume, however often it is mounted.
    claims = [
        {"name": f"claim-{number}", "persistentVolumeClaim": {"claimName": claim}}
        for number, claim in enumerate(_claims(job))
    ]
    return filled(
        restartPolicy="Never" if deploy.kind == "job" else None,
        subdomain=deploy.name if job.workers > 1 else None,
        runtimeClassName=k8s.runtime_class if has_gpus else None,
        serviceAccountName=k8s.service_account,
        automountServiceAccountToken=None if k8s.service_account else False,
        # A Service's name would become variables such as JUPYTER_PORT.
        enableServiceLinks=False,
        imagePullSecrets=[{"name": name} for name in k8s.pull_secrets],
        terminationGracePeriodSeconds=job.grace_seconds,
        securityContext={
            "runAsNonRoot": True,
            "runAsUser": int(user),
            "runAsGroup": int(group or user),
            **({"fsGroup": int(group or user), "fsGroupChangePolicy": "OnRootMismatch"} if claims else {}),
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        affinity=node_affinity(job) if counted else None,
        tolerations=[{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}] * has_gpus,
        resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": deploy.name}] * claimed,
        containers=[container],
        volumes=[{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": _quantity(job.shm_mib())}}, *claims],
    )


def _claims(job: Workload) -> list[str | None]:
    return list(dict.fromkeys(volume.claim for volume in job.deploy.volumes))


def _container(job: Workload, gpus: dict[str, int], claimed: bool) -> Document:
    deploy = job.deploy
    env: list[Document] = [{"name": "TFLAUNCH_SPEC_YAML", "value": _literal(spec_text(job.spec))}]
    if job.workers > 1:
        env.append({"name": "TFLAUNCH_WORKERS", "value": ",".join(f"{n}.{deploy.name}" for n in job.worker_names())})
    for secret in deploy.secrets:
        reference = {"name": secret.secret or deploy.name, "key": secret.key or secret.env}
        env.append({"name": secret.env, "valueFrom": {"secretKeyRef": reference}})
    mounts = [
        filled(name=f"claim-{_claims(job).index(v.claim)}", mountPath=v.path, readOnly=v.read_only or None)
        for v in deploy.volumes
    ]
    limits = filled(cpu=deploy.cpus and f"{deploy.cpus:g}", memory=deploy.memory and _quantity(deploy.memory)) | gpus
    serves = deploy.kind == "service" and deploy.ports
    return filled(
        name=deploy.name,
        image=deploy.image,
        args=list(map(_literal, job.command)),
        env=env,
        ports=[{"containerPort": target} for target in dict.fromkeys(port.target for port in deploy.ports)],
        readinessProbe={"tcpSocket": {"port": deploy.ports[0].target}} if serves else None,
        resources=filled(limits=limits, claims=[{"name": "gpu"}] * claimed),
        securityContext={"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        terminationMessagePolicy="FallbackToLogsOnError",
        volumeMounts=[{"name": "shm", "mountPath": "/dev/shm"}, *mounts],
    )


def _quantity(mib: int) -> str:
    return f"{mib}Mi" if mib % 1024 else f"{mib // 1024}Gi"


def _literal(text: str) -> str:
    """Keep Kubernetes from expanding `$(NAME)`, and from halving `$$`."""
    return text.replace("$", "$$")
