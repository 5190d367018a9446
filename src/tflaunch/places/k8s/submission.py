"""Creating a job's objects, in an order in which a second submission or a killed client loses nothing."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from pathlib import Path
from typing import IO, NamedTuple

from tflaunch.places.code import files_to_send, ignore_files, rules_of, write_archive
from tflaunch.places.image import ProjectImage
from tflaunch.places.k8s.carrier import carrier
from tflaunch.places.k8s.kubectl import Kubectl, Refused
from tflaunch.places.k8s.objects import (
    JOB_LABEL,
    LARGEST_IN_A_SECRET,
    SUBMISSION_LABEL,
    Objects,
    code_secret,
    objects_for,
)
from tflaunch.places.k8s.waiting import why_refused
from tflaunch.places.place import Request, name_is_taken
from tflaunch.places.project import is_inside, working_project
from tflaunch.places.request import script_of
from tflaunch.protocol.errors import GpuUnavailable, SpecError, TryLater, UsageError
from tflaunch.protocol.messages import say
from tflaunch.protocol.project import VENDORED
from tflaunch.render.documents import Document
from tflaunch.render.workload import KEPT_FOLDERS
from tflaunch.scaffold.image_files import ImageFiles
from tflaunch.spec.deploy_kinds import is_in_a_registry
from tflaunch.spec.report import RECORDS


class Parcel(NamedTuple):
    """All that can be settled on this machine."""

    image: ProjectImage
    objects: Objects
    archive: IO[bytes]
    size: int


def prepare(request: Request, stack: contextlib.ExitStack) -> Parcel:
    loaded = request.loaded
    if not is_in_a_registry(loaded.spec.deploy.image):
        raise SpecError(
            f"{loaded.where('deploy.image')}: {loaded.spec.deploy.image} names no registry",
            "set it to a repository that you can push to and the cluster can pull from, as in "
            "`deploy: {image: registry.example.com/team/train}`",
        )
    project = working_project(request)
    archive = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    write_archive(archive, project.folder, _files(request, project), {})
    size, image = os.fstat(archive.fileno()).st_size, ProjectImage(project, loaded.spec)
    objects = objects_for(request, image.name, code_in_secret=size <= LARGEST_IN_A_SECRET)
    return Parcel(image, objects, archive, size)


def _files(request: Request, project: ImageFiles) -> list[Path]:
    spec, script = request.loaded.spec, script_of(request)
    own = map(spec.path, KEPT_FOLDERS)
    paths = files_to_send(project.folder, rules_of(project, [each.partition("${")[0] for each in own if each]))
    if script and not script.is_absolute() and Path(os.path.normpath(script)) not in paths:
        where = " or ".join(ignore_files(project)) or "the rule against hidden files"
        raise SpecError(f"{script} is left out by {where}", f"add the line `!{script}` there")
    # The job compares the Dockerfile with its image's, and finds its project by VENDORED.
    more = [project.dockerfile, VENDORED, *filter(None, map(spec.path, RECORDS))]
    return [*paths, *(Path(name) for name in more if is_inside(name) and os.path.exists(name))]


def create(kubectl: Kubectl, parcel: Parcel, *, has_claim: bool) -> None:
    """The Job comes last, so it never lacks anything, and its name lets only one submission through."""
    objects, note, is_small = parcel.objects, parcel.objects.note, parcel.size <= LARGEST_IN_A_SECRET
    owned = [code_secret(objects, parcel.archive.read() if is_small else None), *objects.others]
    try:
        if objects.claim and has_claim:
            _update_claim(kubectl, objects.claim)
        for each in [*([objects.claim] if objects.claim and not has_claim else []), *owned]:
            _create_own(kubectl, each)
        if not is_small:
            _send_to_claim(kubectl, parcel)
        about = _create_own(kubectl, objects.job)["metadata"]
        if about["labels"][SUBMISSION_LABEL] != note.submission:
            raise name_is_taken(note.ticket.name, "k8s")
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": about["name"], "uid": about["uid"]}
        patch = {"metadata": {"ownerReferences": [owner], "labels": {SUBMISSION_LABEL: note.submission}}}
        kubectl.run("patch", *map(_address, owned), "--type=merge", "--patch", json.dumps(patch))
    except BaseException as error:
        kubectl.run("delete", "jobs,secrets", note.selector, "--wait=false")
        # Another submission of this name would be using the rest.
        if not kubectl.get("jobs", f"--selector={JOB_LABEL}={objects.job['metadata']['name']}"):
            kinds = {each["kind"] for each in owned} | (set() if has_claim else {"pvc"})
            kubectl.run("delete", ",".join(sorted(kinds)), note.selector, "--wait=false")
        if isinstance(error, Refused):
            wait = why_refused(error.said)
            can_pass = "quota" in wait.reason and not wait.is_hopeless
            raise (TryLater if can_pass else GpuUnavailable)(wait.reason) from None
        raise


def _address(found: Document) -> str:
    return f"{found['kind'].lower()}/{found['metadata']['name']}"


def _create_own(kubectl: Kubectl, wanted: Document) -> Document:
    if JOB_LABEL not in (found := kubectl.create(wanted))["metadata"].get("labels", ()):
        raise UsageError(f"the namespace has a {_address(found)} that `--on` did not make", "choose another --name")
    return found


def _send_to_claim(kubectl: Kubectl, parcel: Parcel) -> None:
    note, pod = parcel.objects.note, parcel.objects.job["spec"]["template"]["spec"]
    say(f"sending {parcel.size / 1e6:,.0f} MB to the claim {note.claim}")
    # A new volume is made where its first pod runs, which must be where the job can.
    affinity = {"nodeAffinity": pod.get("affinity", {}).get("nodeAffinity")}
    with carrier(kubectl, note, {"nodeSelector": pod.get("nodeSelector"), "affinity": affinity}) as files:
        files.send(parcel.archive, parcel.size)


def _update_claim(kubectl: Kubectl, claim: Document) -> None:
    name = claim["metadata"]["name"]
    try:
        kubectl.run("patch", "pvc", name, "--type=merge", "--patch-file=/dev/stdin", body=claim)
    except Refused as refused:
        raise SpecError(
            f"the claim {name} holds the checkpoints of the last run, and cannot be changed to fit ({refused.said})",
            "choose another --name to start again on a new claim",
        ) from None
