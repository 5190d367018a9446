"""A locked src/ project, from `init` to a trained model. Each later edit takes effect, or stops the job."""

import json
import shutil

import pytest

from tests.containers.jobs import GPU_IMAGE, accuracy, printed
from tests.containers.test_ci_runners import on_github, on_gitlab
from tests.support import BIN, ROOT, Machine

IMAGE = "digits:cpu"
TRAIN = (ROOT / "app/train.py").read_text()
PROJECT = {
    "pyproject.toml": """
        [project]
        name = "digits"
        version = "1.2"
        requires-python = ">=3.11"
        dependencies = ["tensorflow==2.22.0", "scikit-learn", "numpy<2.5", "pandas==2.2.3", "click<8"]
        scripts = {digits-train = "digits.cli:train", digits-show = "digits.cli:show"}
        [dependency-groups]
        dev = ["pytest"]
        [build-system]
        requires = ["hatchling"]
        build-backend = "hatchling.build"
    """,
    "src/digits/__init__.py": "",
    "src/digits/model.py": TRAIN,
    "src/digits/old.py": "",
    "src/digits/cli.py": """
        import importlib.util, json, os
        ANSWER = 1
        def train():
            from . import model
        def show():
            print("SHOW", json.dumps([ANSWER, bool(importlib.util.find_spec("digits.old")), os.environ.get("WORD")]))
    """,
    "tests/test_cli.py": "from digits import cli\ndef test_answer(): assert cli.ANSWER == 1",
}
ADDED_LATER = ("token", "cifar/batch_1", "tools/plot.py")
GIT = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com")


@pytest.fixture(scope="module")
def built(engine, tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("digits"), None, None)
    for name, text in PROJECT.items():
        machine.write(f"digits/{name}", text)
    folder = machine.dir / "digits"
    assert machine.run(BIN / "uv", "lock", "--system-certs", cwd=folder).returncode == 0
    assert "docker compose" in machine.tflaunch("init", cwd=folder).stderr
    for name in ADDED_LATER:
        machine.write(f"digits/{name}", "")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "first"]):
        machine.run(*GIT, *arguments, cwd=folder)
    with engine.restarted(online=True):
        engine.build(IMAGE, folder, "--target", "cpu")
    return folder


@pytest.fixture
def project(box, built):
    shutil.copytree(built, box.dir, dirs_exist_ok=True)
    for name in ("probe.py", "echo.py"):
        (box.dir / name).unlink()
    box.dir.chmod(0o777)
    return box


def edit(box, name, old, new):
    text = (box.dir / name).read_text()
    assert old in text
    (box.dir / name).write_text(text.replace(old, new))


def edit_the_code(box):
    edit(box, "src/digits/cli.py", "ANSWER = 1", "ANSWER = 2")
    (box.dir / "src/digits/old.py").unlink()


def up(box, file="compose.cpu.yaml", service="digits"):
    done = box.engine.compose(f"--file={box.dir / file}", "up", "--no-build", "--exit-code-from", service, check=False)
    done.stdout += done.stderr
    return done


def test_compose_trains_it_and_the_record_says_what_ran(project):
    edit(project, "devices.yaml", "profiles:", "report: {dir: outputs}\nprofiles:")
    assert accuracy(up(project).stdout) >= 0.95
    assert (project.dir / "outputs/model.keras").exists()
    record = json.loads((project.dir / "outputs/run.json").read_text())
    assert record["packages"]["pandas"] == "2.2.3"
    assert record["packages"]["click"].startswith("7.")
    assert record["commit"] == {"id": project.machine.run("git", "rev-parse", "HEAD").stdout.strip(), "clean": False}
    assert record["image"]["name"] == IMAGE
    assert record["image"]["content_id"]


def test_of_the_files_added_after_init_only_code_is_in_the_image(project):
    files = project.run(IMAGE, "sh", "-c", "find . -type f -printf '%P\\n'").stdout.splitlines()
    assert [name for name in ADDED_LATER if name in files] == ["tools/plot.py"]


def test_under_compose_each_edit_counts_or_says_what_to_run(project):
    edit(project, "devices.yaml", "digits-train", "digits-show")
    stopped = up(project)
    assert stopped.returncode == 78
    assert "tflaunch render --all" in stopped.stdout
    assert project.machine.tflaunch("render", "--all").returncode == 0
    edit_the_code(project)
    edit(project, "devices.yaml", "profiles:", "env: {WORD: new}\nprofiles:")
    edit(project, "pyproject.toml", "[build-system]", "[tool.ruff]  # settings\nfix = true\n[build-system]")
    assert printed("SHOW", up(project).stdout) == [[2, False, "new"]]
    edit(project, "pyproject.toml", "pandas==2.2.3", "pandas")
    stopped = up(project)
    assert stopped.returncode == 78
    assert "--build" in stopped.stdout


@pytest.mark.parametrize(("target", "runner"), [("github", on_github), ("gitlab", on_gitlab)])
def test_a_ci_job_tests_the_checkout_with_the_projects_own_pytest(project, target, runner):
    text = project.machine.tflaunch("render", target, "--profile", "cpu", "--", "-m", "pytest").stdout
    text = text.replace("\ndigits:\n", "\ntrain:\n")
    assert "1 passed" in runner(project, text, with_gpus=False)[0].stdout
    edit_the_code(project)
    shutil.rmtree(project.dir / ".tflaunch")
    done, _ = runner(project, text, with_gpus=False)
    assert done.returncode
    assert "1 failed" in done.stdout


@pytest.mark.parametrize("folder", [".", "tests", "../elsewhere"])
def test_run_image_runs_the_folder_and_records_the_images_id(project, folder):
    edit_the_code(project)
    (project.dir / folder).mkdir(exist_ok=True)
    spec = ["--spec", project.dir / "devices.yaml"] if folder == "../elsewhere" else []
    options = (*spec, "--image", IMAGE, "--gpus", "none", "--report", "out")
    done = project.machine.tflaunch("run", *options, "digits-show", cwd=project.dir / folder)
    assert printed("SHOW", done.stdout) == [[2, False, None]], done.stderr
    record = json.loads((project.dir / folder / "out/run.json").read_text())
    assert record["image"]["id"] == project.engine.inspect(IMAGE)["Id"]


def test_without_the_folder_the_images_copy_runs_and_configure_works_beside_the_projects_click(project):
    assert printed("SHOW", project.run(IMAGE, "--gpus", "none", "digits-show").stdout) == [[1, True, None]]
    program = (
        "import tflaunch; print(tflaunch.configure({'gpus': 'none'}).strategy); import click; print(click.__version__)"
    )
    assert project.run(IMAGE, "sh", "-c", f'python -c "{program}"').stdout == "none\n7.1.2\n"
    edit(project, "pyproject.toml", "pandas==2.2.3", "pandas")
    stale = project.run("--workdir=/shared", IMAGE, "sh", "-c", f'python -c "{program}"', check=False)
    assert "the image was built before a change to pyproject.toml" in stale.stderr


def test_gpus_edited_in_the_spec_or_in_the_compose_file_must_agree(box):
    spec = {"gpus": [2], "deploy": {"image": GPU_IMAGE, "command": "echo.py", "compose": {"code": "."}}}
    spec["deploy"]["compose"]["patch"] = {"services": {"train": {"environment": {"TFLAUNCH_LEASE_DIR": "/tmp"}}}}
    box.render(spec, "compose", "-o", "compose.yaml")
    edit(box, "compose.yaml", "/run/lock:", f"{box.locks}:")
    edit(box, "devices.yaml", "[2]", "[3]")
    stopped = up(box, "compose.yaml", "train")
    assert stopped.returncode == 78
    assert "asks for GPU 3, and this container has GPU 2" in stopped.stdout
    edit(box, "compose.yaml", 'device_ids: ["2"]', 'device_ids: ["3"]')
    assert "/GPU:0 = GPU 3 (NVIDIA GeForce RTX 4090" in up(box, "compose.yaml", "train").stdout
    edit(box, "devices.yaml", "[3]", "[2]")
    assert "there is no GPU 2 here" in up(box, "compose.yaml", "train").stdout
