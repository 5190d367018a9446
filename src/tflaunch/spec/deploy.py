"""The `deploy` section: how the job runs in a container."""

from typing import Annotated, Any

from msgspec import field

from tflaunch.spec.deploy_kinds import (
    APT_PACKAGE,
    COMMAND,
    CPUS,
    DNS_LABEL,
    EXTRA,
    IMAGE,
    LABEL_VALUE,
    LABELS,
    NAME,
    OBJECT_NAME,
    PATCH,
    PORTS,
    PRODUCTS,
    RAM,
    RESOURCE,
    SECRETS,
    URL_PATH,
    USER,
    VOLUMES,
    Port,
    Product,
    Secret,
    Volume,
    words,
)
from tflaunch.spec.kinds import BOOLEAN, DURATION, PATH, TEXT, choice, integer
from tflaunch.spec.section import Section
from tflaunch.spec.slurm import Slurm

Patch = Annotated[dict[str, Any], PATCH, "Merged into the rendered file last."]


class Compose(Section, frozen=True):
    build: Annotated[str | None, PATH, "The Dockerfile that makes the image; its folder is the context."] = None
    code: Annotated[str | None, PATH, "A folder mounted over the image's /app, so that edits need no rebuild."] = None
    code_owner: Annotated[str | None, USER, "Who owns `code`. The job runs as this user, unless `user` is set."] = None
    tools: Annotated[bool, BOOLEAN, "Add the services `jupyter` and `tensorboard`, which start when named."] = False
    patch: Patch = field(default_factory=dict)


class Kubernetes(Section, frozen=True):
    context: Annotated[str | None, TEXT, "For `--on k8s`: kubectl's context; by default, the current one."] = None
    storage: Annotated[int, RAM, "For `--on k8s`: the size of the job's own volume claim."] = 10 * 1024
    storage_class: Annotated[str | None, OBJECT_NAME, "That claim's StorageClass; by default, the cluster's."] = None
    outputs_claim: Annotated[bool, BOOLEAN, "A rendered Job mounts the claim NAME-outputs at /app/outputs."] = False
    one_node: Annotated[bool, BOOLEAN, "All of the job's pods run on one node, so ReadWriteOnce is enough."] = False
    dra: Annotated[bool, BOOLEAN, "Ask for GPUs with a resource claim, as `render k8s --dra` does."] = False
    platform: Annotated[str, choice("gpu-operator", "gke"), "Which platform's GPU labels the nodes have."] = (
        "gpu-operator"
    )
    namespace: Annotated[str | None, DNS_LABEL, "The namespace of every object."] = None
    runtime_class: Annotated[
        str | None, OBJECT_NAME, "The pod's runtimeClassName, for clusters whose default runtime has no GPUs."
    ] = None
    queue: Annotated[str | None, LABEL_VALUE, "A Kueue local queue."] = None
    service_account: Annotated[str | None, OBJECT_NAME, "The pod's account; without one it gets no API token."] = None
    pull_secrets: Annotated[tuple[str, ...], words(OBJECT_NAME), "Secrets for pulling the image."] = ()
    resource: Annotated[str | None, RESOURCE, "The GPU resource, where the cluster has renamed it."] = None
    mig_strategy: Annotated[str, choice("mixed", "single"), "How the GPU Operator offers MIG slices."] = "mixed"
    node_selector: Annotated[dict[str, str], LABELS, "Only nodes with these labels."] = field(default_factory=dict)
    priority_class: Annotated[str | None, OBJECT_NAME, "The pod's PriorityClass."] = None
    labels: Annotated[dict[str, str], LABELS, "Labels for every object and pod."] = field(default_factory=dict)
    network_policy: Annotated[bool, BOOLEAN, "Only the job's own pods reach the workers' ports."] = True
    products: Annotated[tuple[Product, ...], PRODUCTS, "GPU models that tflaunch doesn't know."] = ()
    patch: Patch = field(default_factory=dict)


class GitHub(Section, frozen=True):
    runs_on: Annotated[tuple[str, ...], words(TEXT), "The runner's labels."] = ("self-hosted", "gpu")
    patch: Patch = field(default_factory=dict)


class GitLab(Section, frozen=True):
    tags: Annotated[tuple[str, ...], words(TEXT), "The runner's tags."] = ("gpu",)
    patch: Patch = field(default_factory=dict)


class Health(Section, frozen=True):
    port: Annotated[int | None, integer(1, 65535), "The container's port; by default, the first of `ports`."] = None
    path: Annotated[str, URL_PATH, "The path that returns 200 while the service is healthy."] = "/"


class Deploy(Section, frozen=True):
    name: Annotated[str, NAME, "The name of the service or job."] = "train"
    image: Annotated[str, IMAGE, "The image to run."] = "tflaunch:latest"
    command: Annotated[
        tuple[str, ...], COMMAND, "What follows `tflaunch run`; by default, the image's own. No shell reads it."
    ] = ()
    system_packages: Annotated[
        tuple[str, ...], words(APT_PACKAGE), "Packages that the image's build installs with apt."
    ] = ()
    extras: Annotated[tuple[str, ...], words(EXTRA), "The project's extras and groups that the build installs."] = ()
    kind: Annotated[str, choice("job", "service"), "A job ends; a service is kept running."] = "job"
    replicas: Annotated[int, integer(1, 1024), "How many copies of a service run, each with the spec's GPUs."] = 1
    health: Annotated[Health | None, Health, "A service's HTTP check."] = None
    volumes: Annotated[tuple[Volume, ...], VOLUMES, "Folders of the host, or volume claims."] = ()
    secrets: Annotated[tuple[Secret, ...], SECRETS, "Variables whose values are never written to a file."] = ()
    ports: Annotated[tuple[Port, ...], PORTS, "Ports to publish, on loopback unless an address is given."] = ()
    cpus: Annotated[float | None, CPUS, "The CPU quota of each container."] = None
    memory: Annotated[int | None, RAM, "The most RAM for each container."] = None
    shm_size: Annotated[int | None, RAM, "The size of /dev/shm; by default 1GiB for each GPU."] = None
    user: Annotated[str | None, USER, "The UID or UID:GID that the job runs as."] = None
    grace: Annotated[float, DURATION, "How long a stopped job has to exit before it is killed."] = 60.0
    compose: Annotated[Compose, Compose, "For `render compose`."] = Compose()
    k8s: Annotated[Kubernetes, Kubernetes, "For `render k8s` and `--on k8s`."] = Kubernetes()
    slurm: Annotated[Slurm, Slurm, "For `render slurm` and `--on slurm`."] = Slurm()
    github: Annotated[GitHub, GitHub, "For `render github`."] = GitHub()
    gitlab: Annotated[GitLab, GitLab, "For `render gitlab`."] = GitLab()
