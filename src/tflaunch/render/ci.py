"""A job for a self-hosted GPU runner, on GitHub or GitLab."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
from pathlib import Path, PurePosixPath

from tflaunch.protocol.handoff import CI_VARIABLE
from tflaunch.protocol.project import APP, find_project
from tflaunch.render.documents import filled, patched, to_yaml, to_yaml_without_dollars
from tflaunch.render.workload import LOCKS, Workload, docker_size
from tflaunch.spec.report import DEFAULT_REPORT_DIR

# What makes a run on a shared runner fair and repeatable, wherever the spec does not say otherwise.
GPU_DEFAULTS = {"gpus.exclusive": True, "gpus.wait": 1800.0}
RUN_DEFAULTS = {"runtime.seed": 0, "runtime.deterministic": True, "report.dir": DEFAULT_REPORT_DIR}
# The runner cannot delete root's files, so its next checkout would fail.
GIVE_BACK = {
    "name": "Give the files back to the runner's user",
    "if": "always()",
    "run": 'chown -hR "$(stat -c %u:%g "$GITHUB_WORKSPACE")" "$GITHUB_WORKSPACE" "$RUNNER_TEMP"',
}
GITLAB_KEYWORDS = ("cache", "default", "image", "include", "pages", "services", "stages", "types", "variables")
GITLAB_RESERVED = (*GITLAB_KEYWORDS, "workflow", "spec", "true", "false", "nil")


def render_github(job: Workload) -> str:
    deploy, has_gpus = job.deploy, bool(job.gpus.count)
    _check(job)
    options = [
        *(["--gpus all"] if has_gpus else []),
        # The runner replaces the entrypoint, and tini with it.
        "--init",
        # The workspace belongs to the runner's user, whom the image cannot know.
        f"--user {deploy.user or 0}",
        f"--shm-size {docker_size(job.shm_mib(job.workers))}",
        *([f"--cpus {deploy.cpus:g}"] if deploy.cpus else []),
        *([f"--memory {docker_size(deploy.memory)}"] if deploy.memory else []),
    ]
    env = filled(TFLAUNCH_SPEC_YAML=_spec_text(job, "github"), TFLAUNCH_GRANTED="all" if has_gpus else "")
    env[CI_VARIABLE] = "github"
    env |= {secret.env: f"${{{{ secrets.{secret.env} }}}}" for secret in deploy.secrets}
    record = {"name": f"{deploy.name}-record", "path": job.spec.report.dir, "if-no-files-found": "warn"}
    body = {
        "runs-on": list(deploy.github.runs_on),
        "container": filled(image=deploy.image, options=" ".join(options), volumes=_volumes(job)),
        "steps": [
            {"name": "Check out", "uses": "actions/checkout@v5"},
            {"name": "Run", "env": env, "run": "\n".join([*_secret_checks(job), f"exec {_run_line(job)}"])},
            {"name": "Keep the record", "if": "always()", "uses": "actions/upload-artifact@v7", "with": record},
        ],
    }
    # No pull_request: it would run a stranger's code on this runner.
    workflow = {"name": deploy.name, "on": ["push", "workflow_dispatch"], "permissions": {"contents": "read"}}
    workflow = patched(workflow | {"jobs": {deploy.name: body}}, deploy.github.patch)
    if (deploy.user or "0").partition(":")[0] == "0":
        # After the patch, whose steps also write as root.
        with contextlib.suppress(KeyError, TypeError, AttributeError):
            workflow["jobs"][deploy.name]["steps"].append(GIVE_BACK)
    return to_yaml(workflow)


def render_gitlab(job: Workload) -> str:
    deploy, has_gpus = job.deploy, bool(job.gpus.count)
    _check(job)
    if deploy.name in GITLAB_RESERVED:
        raise job.refusal("deploy.name", f"{deploy.name} is a keyword of GitLab's", "choose another name")
    runner = filled(
        gpus="all" if has_gpus else "",
        volumes=_volumes(job),
        shm_size=job.shm_mib(job.workers) << 20,
        cpus=deploy.cpus and f"{deploy.cpus:g}",
        memory=deploy.memory and docker_size(deploy.memory),
    )
    job.notices.append(f"GitLab sets {', '.join(runner)} for each runner: copy the file's first lines to config.toml")
    # Without the mount, each job would see only its own lease.
    advice = f"mount {LOCKS} in the runner config, so that jobs queue for a GPU"
    lease_check = f"grep -q ' {LOCKS} ' /proc/mounts || {{ echo '{advice}' >&2; exit 69; }}"
    body = filled(
        image=filled(name=deploy.image, docker=filled(user=deploy.user)),
        tags=deploy.gitlab.tags,
        variables={"TFLAUNCH_SPEC_YAML": _spec_text(job, "gitlab"), CI_VARIABLE: "gitlab"},
        script=[*([lease_check] if has_gpus else []), *_secret_checks(job), _run_line(job)],
        artifacts={"when": "always", "paths": [job.spec.report.dir]},
    )
    settings = "".join(f"#   {key} = {json.dumps(value)}\n" for key, value in runner.items())
    comment = f"# The runner's config.toml needs, under [runners.docker]:\n{settings}"
    return comment + to_yaml(patched({deploy.name: body}, deploy.gitlab.patch))


def settle_for_ci(job: Workload) -> None:
    """Change the spec to suit a shared runner."""
    if job.gpus.count and job.gpus.fallback == "cpu":
        raise job.refusal("gpus.fallback", "a GPU job would pass without a GPU", "use a profile with `fallback: error`")
    for key, value in ((GPU_DEFAULTS if job.gpus.count else {}) | RUN_DEFAULTS).items():
        section, name = key.split(".")
        if key not in job.loaded.places or getattr(getattr(job.spec, section), name, None) is None:
            job.change(section, **{name: value})


def _check(job: Workload) -> None:
    deploy = job.deploy
    job.leave_out_sweep()
    if deploy.kind == "service":
        raise job.refusal("deploy.kind", "a CI job must end", "use a profile with `kind: job`")
    if deploy.ports:
        raise job.refusal("deploy.ports", "a CI job publishes no port", "use a profile with `ports: null`")
    settle_for_ci(job)
    if "@sha256:" not in deploy.image:
        job.notice("deploy.image", f"{deploy.image} can change under the job; pin it as NAME@sha256:DIGEST")
    if "deploy.grace" in job.loaded.places:
        job.notice("deploy.grace", "the runner decides how long a cancelled job has to exit")
    if not deploy.command:
        job.notice("deploy.command", "not set, so the job runs train.py")
    record = job.spec.report.dir or ""
    if record.startswith(("/", "~", "..")) or "$" in record:
        raise job.refusal("report.dir", "a runner keeps only plain paths inside the checkout", "use one, or remove it")


def _volumes(job: Workload) -> list[str]:
    mounts = [f"{LOCKS}:{LOCKS}"] if job.gpus.count else []
    for volume in job.host_volumes(named=True):
        mount = f"{volume.host or volume.volume}:{volume.path}"
        if not (volume.volume or mount.startswith("/")) or mount.count(":") > 1 or "$" in mount or '"' in mount:
            raise job.refusal(
                "deploy.volumes",
                f"a runner cannot mount {mount}",
                "use a profile that gives an absolute path on the runner, with no colon, quote or $, "
                "or a named volume, as {volume: NAME, path: PATH}",
            )
        mounts.append(mount + (":ro" if volume.read_only else ""))
    return mounts


def _secret_checks(job: Workload) -> list[str]:
    return [f': "${{{secret.env}:?add it to the CI secrets}}"' for secret in job.deploy.secrets]


def _checkout(job: Workload) -> Path:
    spec_folder = job.host_path(".").resolve()
    return Path(find_project(str(spec_folder), mark=".git") or os.path.commonpath([spec_folder, job.folder.resolve()]))


def _spec_text(job: Workload, target: str) -> str:
    if path := job.spec_within(_checkout(job)):
        return job.pointer_text(target, path, ["all"] if job.gpus.count else [], to_yaml_without_dollars)
    return job.spec_text(to_yaml_without_dollars)


def _in_checkout(job: Workload, word: str) -> str:
    """A path under /app would name the image's copy of the code."""
    mounted = (volume.path for volume in job.host_volumes(named=True))
    if not word.startswith(f"{APP}/") or any(map(PurePosixPath(word).is_relative_to, mounted)):
        return word
    project = find_project(str(job.host_path(".").resolve())) or _checkout(job)
    return os.path.relpath(Path(project, word.removeprefix(f"{APP}/")), _checkout(job))


def _run_line(job: Workload) -> str:
    line = shlex.join(["tflaunch", "run", *(_in_checkout(job, word) for word in job.command or ["train.py"])])
    # These are inside single quotes, where an empty pair parts what the CI service would take for an expression.
    return line.replace("${{", "$''{{").replace("$[[", "$''[[")
