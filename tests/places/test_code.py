"""What leaves this machine, and what is refused before anything does."""

import os
import tarfile

import pytest

from tflaunch.places.code import files_to_send, rules_of, write_archive
from tflaunch.places.image import ProjectImage
from tflaunch.scaffold.image_files import ImageFiles
from tflaunch.spec.load import SpecOptions, load_spec

SPEC = "{gpus: 1, deploy: {image: registry.example.com/team/train:1}}"
ALWAYS_AT_HOME = [".env", "deep/.env.local", ".git/config", "env/pyvenv.cfg", "__pycache__/a.pyc", "ck/fit-1.ckpt"]


def sent(machine, *names):
    for name in names:
        machine.write(name, "")
    paths = files_to_send(machine.dir, rules_of(ImageFiles(machine.dir), ["./ck/"]))
    return {str(path) for path in paths if path.name != ".dockerignore" and not (machine.dir / path).is_dir()}


def test_without_an_ignore_file_all_but_hidden_files_are_sent(cpu):
    assert sent(cpu, "train.py", "data/rows.csv", ".aws/credentials", *ALWAYS_AT_HOME) == {"train.py", "data/rows.csv"}


def test_an_ignore_file_decides_the_rest_also_for_odd_names(cpu):
    (cpu.dir / ".dockerignore").write_bytes(b"\xef\xbb\xbf**/*.pem\r\ndata\r\n!data/labels.txt\r\n!.env\r\n!.flags\r\n")
    names = ["a\nb/key.pem", "a\nb/two words.py", "data/rows.csv", "data/labels.txt", ".flags", ".netrc", "b/.ssh/key"]
    assert sent(cpu, *names, *ALWAYS_AT_HOME) == {"a\nb/two words.py", "data/labels.txt", ".flags"}


def test_what_the_users_own_ignore_file_leaves_out_stays_at_home_after_init(cpu):
    cpu.write(".dockerignore", "private.yaml")
    cpu.write("train.py", "print()")
    assert cpu.tflaunch("init").returncode == 0
    files = sent(cpu, "private.yaml", "settings.yaml", "rows.csv")
    assert files & {"private.yaml", "settings.yaml", "rows.csv"} == {"settings.yaml"}


def test_the_ignore_file_of_init_keeps_out_logins_that_are_added_later(cpu):
    cpu.write("train.py", "print()")
    assert cpu.tflaunch("init").returncode == 0
    logins = {"secrets.yaml", "conf/db-credentials.toml", "id_rsa", "conf/kubeconfig", "token", "new/deploy_key"}
    code = {"conf/model.yaml", "secret_sharing/split.py", "read_credentials.py", "new/model.py"}
    assert sent(cpu, *logins, *code) & (logins | code) == code


def test_a_file_without_a_suffix_is_sent_if_it_is_a_program_or_is_named(cpu):
    cpu.write("train.py", "print()")
    assert cpu.tflaunch("init").returncode == 0
    with (cpu.dir / ".dockerignore").open("a") as file:
        file.write("!vocab\n")
    cpu.write("bin/prepare", "").chmod(0o755)
    files = sent(cpu, "vocab/en", "cifar/batch_1")
    assert {"bin/prepare", "vocab/en", "Dockerfile"} <= files
    assert "cifar/batch_1" not in files


def test_an_ignore_file_of_the_users_own_keeps_dockers_meaning(cpu):
    cpu.write(".dockerignore", "**/*.*\n!**/*.py")
    assert sent(cpu, "train.py", "rows.csv", "labels") == {"train.py", "labels"}


def test_an_archive_has_links_as_links_and_each_files_own_bytes_and_time(cpu):
    os.utime(cpu.write("a", "text"), (5, 5))
    os.link(cpu.dir / "a", cpu.dir / "b")
    (cpu.dir / "c").symlink_to(cpu.write(".env", "secret"))
    with (cpu.root / "archive").open("w+b") as file:
        write_archive(file, cpu.dir, files_to_send(cpu.dir, rules_of(ImageFiles(cpu.dir))), {})
        with tarfile.open(fileobj=file) as archive:
            assert [(each.name, each.size) for each in archive] == [("a", 4), ("b", 4), ("c", 0)]
            assert archive.getmember("a").mtime == 5


@pytest.mark.parametrize(
    ("name", "text", "is_new"),
    [
        ("train.py", "print(2)", False),
        ("devices.yaml", SPEC.replace("gpus: 1", "gpus: 2"), False),
        ("requirements.txt", "numpy  # a comment", False),
        ("requirements.txt", "numpy==2.1.0", True),
        ("devices.yaml", SPEC.replace("image", "system_packages: [git], image"), True),
        ("devices.yaml", SPEC.replace("gpus: 1", "gpus: none"), True),
    ],
)
def test_the_images_name_changes_only_with_what_is_installed(cpu, name, text, is_new):
    def image():
        return ProjectImage(ImageFiles(cpu.dir), load_spec(SpecOptions(str(cpu.dir / "devices.yaml")), {}).spec).name

    for each, content in {"devices.yaml": SPEC, "requirements.txt": "numpy", "train.py": "print(1)"}.items():
        cpu.write(each, content)
    before = image()
    assert before.startswith("registry.example.com/team/train:gpu-")
    cpu.write(name, text)
    assert (image() != before) == is_new


@pytest.mark.parametrize(
    ("files", "arguments", "status", "words"),
    [
        ({"devices.yaml": "gpus: 1"}, ["train.py"], 78, "tflaunch:latest names no registry"),
        ({"a.bin": 400, "data/b.bin": 200}, ["train.py"], 78, "400.0 MB  a.bin\n    200.0 MB  data/b.bin"),
        ({".dockerignore": "*.py"}, ["train.py"], 78, "train.py is left out by .dockerignore"),
        ({}, ["absent.py"], 127, "absent.py: no such file"),
        ({"../out.py": ""}, ["../out.py"], 2, "outside the working folder"),
        ({"sub/.tflaunch/a": "", "sub/train.py": ""}, ["sub/train.py"], 2, "the project's folder is sub"),
        ({}, ["--set", "deploy.kind=service", "train.py"], 78, "a service has none"),
        ({}, ["--gpus", "all", "train.py"], 78, "the device plugin needs a number"),
        ({}, ["--image", "a", "train.py"], 2, "Choose one of --on and --image"),
        ({}, [], 2, "Name what to run"),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_the_cluster_is_asked(cpu, files, arguments, status, words):
    kubectl = cpu.write("../bin/kubectl", f'#!/bin/sh\necho "$1" >> {cpu.root}/asked\nexit 1\n')
    kubectl.chmod(0o755)
    for name, content in ({"devices.yaml": SPEC, "train.py": ""} | files).items():
        path = cpu.write(name, content if isinstance(content, str) else "")
        if isinstance(content, int):
            os.truncate(path, content * 10**6)
    cpu.write("../asked", "")
    done = cpu.tflaunch("run", "--on", "k8s", *arguments, env={"PATH": f"{kubectl.parent}:{cpu.env['PATH']}"})
    assert done.returncode == status, done.stderr
    assert words in done.stderr
    assert set((cpu.root / "asked").read_text().split()) <= {"config"}
