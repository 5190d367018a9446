"""Which files and extras the image is built from, which Python it gets, and what counts as a change to them."""

from pathlib import Path

import pytest

from tests.in_process import write
from tflaunch.host.image import Built
from tflaunch.protocol.errors import SpecError
from tflaunch.scaffold.built import check_project, digests_of
from tflaunch.scaffold.declared import find_declared

pytestmark = pytest.mark.usefixtures("command")
PROJECT = "[project]\nname = 'p'\n"
EXTRAS = f"{PROJECT}[project.optional-dependencies]\n"
POETRY = "[tool.poetry]\nname = 'p'\n[tool.poetry.dependencies]\n"
TRIXIE, BOOKWORM = "debian:trixie-slim", "debian:bookworm-slim"


def declared(files):
    write(**files)
    return find_declared(Path())


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        ({"requirements.txt": "", "requirements-gpu.txt": ""}, "requirements.txt"),
        ({"requirements/base.txt": "", "requirements/dev.txt": "-r base.txt"}, "requirements/base.txt"),
        ({"requirements/base.txt": "", "requirements/ml.txt": "-r base.txt"}, "requirements/ml.txt"),
        ({"requirements-gpu.txt": "", "requirements-cpu.txt": ""}, "requirements-gpu.txt"),
        ({"Requirements.txt": ""}, "Requirements.txt"),
        ({"app/requirements.txt": "", "docs/requirements.txt": "", "pyproject.toml": ""}, "app/requirements.txt"),
        ({"demo/requirements.txt": "", "pyproject.toml": f"{PROJECT}dependencies = ['a']"}, None),
        ({"requirements-gpu.txt": "", "uv.lock": ""}, None),
        ({"gpu/requirements.txt": "", "requirements-dev.txt": "pytest"}, "gpu/requirements.txt"),
    ],
)
def test_the_requirements_file_is_chosen(files, chosen):
    assert declared(files).requirements == (chosen and Path(chosen))


@pytest.mark.parametrize(
    ("line", "local"),
    [
        ("-e .[gpu]", "."),
        (".", "."),
        ("./libs/a ; os_name == 'posix'", "libs/a"),
        ("-e libs/a", "libs/a"),
        ("a @ file:libs/a", "libs/a"),
        ("wheels/b.whl", "wheels/b.whl"),
        ("--find-links=wheels", "wheels"),
        ("-f https://example.com/wheels", None),
        ("-e git+https://example.com/a.git#egg=a", None),
        ("a @ https://example.com/a.whl", None),
        ("a@https://example.com/a.whl", None),
        ("https://example.com/a.whl", None),
        ("a.b==1.0", None),
    ],
)
def test_what_lies_in_the_project_is_told_from_what_is_downloaded(line, local):
    found = declared({"requirements.txt": line, "libs/a/setup.py": "", "wheels/b.whl": ""})
    assert found.local == ([Path(local)] if local else [])


@pytest.mark.parametrize(
    ("pyproject", "training", "tests"),
    [
        (f"{EXTRAS}gpu = ['tensorflow']\ncpu = ['tensorflow-cpu']\nplots = ['a']\ntest = ['b']", ["gpu"], ["test"]),
        (f"{EXTRAS}all = ['tensorflow', 'pytest', 'a']\nml = ['tensorflow']\ndev = ['pytest']", ["ml"], ["dev"]),
        (f"{PROJECT}dependencies = ['tensorflow']\n[dependency-groups]\ntrain = ['a']\ndev = ['ruff']", ["train"], []),
        (f"{PROJECT}[dependency-groups]\ndata = ['a']\n[tool.uv]\ndefault-groups = ['data']", ["data"], []),
        (f"{POETRY}[tool.poetry.group.ml.dependencies]\ntensorflow = '*'", ["ml"], []),
        (f"{POETRY}[tool.poetry.dev-dependencies]\npytest = '*'", [], ["dev"]),
    ],
)
def test_the_extras_for_training_and_for_tests_are_taken(pyproject, training, tests):
    found = declared({"pyproject.toml": pyproject})
    assert found.for_training == training
    assert found.for_tests == tests


def test_an_extra_that_the_spec_names_does_not_displace_tensorflows():
    files = {"pyproject.toml": f"{EXTRAS}tf = ['tensorflow']\nplots = ['a']", "devices.yaml": "deploy: {extras: plots}"}
    assert declared(files).for_training == ["plots", "tf"]


def test_a_list_that_setup_py_names_counts_and_a_changelog_does_not():
    files = dict.fromkeys(["deps/base.prod.txt", "other/base.prod.txt", "CHANGES.txt"], "")
    found = declared(files | {"setup.py": "read('deps', 'base.prod.txt'), read('CHANGES.txt')"})
    assert set(map(str, found.texts)) == {"setup.py", "deps/base.prod.txt"}


def test_rival_extras_for_tensorflow_are_asked_about_until_the_spec_names_one(command):
    write(**{"pyproject.toml": f"{EXTRAS}old = ['tensorflow==2.19.0']\nnew = ['tensorflow']\nplots = ['a']"})
    asked = command("init")
    assert asked.returncode == 78
    assert "[old, new]" in asked.stderr
    write(**{"devices.yaml": "deploy: {extras: [new]}"})
    said = command("init").stderr
    assert "has the optional dependencies [new]" in said
    assert "did not install the optional dependencies [old, plots]" in said


@pytest.mark.parametrize(
    ("files", "base"),
    [
        ({"requirements.txt": "tensorflow>=2.12\nnumpy>=1.24\ntensorflow-hub==0.16.1"}, TRIXIE),
        ({"requirements.txt": "tensorflow==2.22.1\nnumpy==2.3.0"}, TRIXIE),
        ({"requirements.txt": "tensorflow[and-cuda]==2.15.0"}, BOOKWORM),
        ({"requirements.txt": "tensorflow>=2.10,<2.20"}, BOOKWORM),
        ({"requirements.txt": "numpy<2"}, BOOKWORM),
        ({"requirements.txt": "keras<3"}, BOOKWORM),
        ({"pyproject.toml": f"{POETRY}python = '~3.11'"}, BOOKWORM),
        ({"pyproject.toml": f"{POETRY}python = '^3.10'\ntensorflow = '2.17.0'"}, BOOKWORM),
        ({"pyproject.toml": f"{POETRY}python = '>=3.9 <3.11'"}, "python:3.10-slim-trixie"),
        ({"pyproject.toml": f"{PROJECT}requires-python = '>=3.11.5,<3.12'"}, "python:3.11-slim-trixie"),
        ({"pyproject.toml": f"{PROJECT}requires-python = '==3.12.3'"}, "python:3.12.3-slim"),
        ({"pyproject.toml": f"{PROJECT}requires-python = '==3.10'"}, "python:3.10.0-slim"),
        ({".python-version": "3.9.14\n"}, "python:3.9-slim-trixie"),
        ({".venv/pyvenv.cfg": "home = /usr/bin\nversion_info = 3.12.3\n"}, "python:3.12-slim-trixie"),
        ({"Pipfile": "[requires]\npython_version = '3.11'"}, BOOKWORM),
        ({"uv.lock": "url = 'tensorflow-2.15.1-cp311-cp311-manylinux_2_17_x86_64.whl'"}, BOOKWORM),
    ],
)
def test_the_base_has_a_python_that_suits_the_project(command, files, base):
    write(**files)
    command("init")
    assert f"ARG BASE={base}\n" in Path("Dockerfile").read_text()


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"requirements.txt": "-r gone.txt"}, "requirements.txt: cannot find gone.txt"),
        ({"requirements.txt": "-e ../other"}, "outside the project"),
        ({"requirements.txt": "six @ file:///croot/six_1/work"}, "outside the project"),
        ({"requirements/a.txt": "", "requirements/b.txt": ""}, "`-r requirements/a.txt`"),
        ({"environment.yml": "dependencies: [tensorflow]"}, "environment.yml lists packages for conda"),
        ({"env-gpu.yaml": "dependencies: []", "web/requirements.txt": ""}, "env-gpu.yaml lists packages for conda"),
        ({"opt/environment.yml": "dependencies: []"}, "opt/environment.yml lists packages for conda"),
        ({"pixi.toml": "", "pyproject.toml": f"{PROJECT}dependencies = ['a']"}, "pixi.toml lists packages for conda"),
        ({"pyproject.toml": f"{PROJECT}[tool.pixi.dependencies]\nnumpy = '*'"}, "[tool.pixi] of pyproject.toml"),
        ({"pyproject.toml": "[project"}, "pyproject.toml: Expected"),
        ({"pyproject.toml": f"{PROJECT}requires-python = '<3.6'"}, "--base"),
        ({"pyproject.toml": f"{PROJECT}[tool.uv.sources]\na.path = '../a'"}, "outside the project"),
    ],
)
def test_what_cannot_be_built_is_refused_before_anything_is_written(command, files, said):
    write(**files)
    done = command("init")
    assert done.returncode == 78
    assert said in done.stderr
    assert {str(path) for path in Path().rglob("*") if path.is_file()} == set(files)


FILES = {
    "pyproject.toml": f"{PROJECT}dependencies = ['a']\n[tool.uv.sources]\na.path = 'libs/a'\n[tool.ruff]\nfix = true\n",
    "uv.lock": "version = 1\n",
    "t.Dockerfile": "ARG BASE=a\n",
    "requirements.txt": "-r more.txt\nb==1\nwheels/c.whl\n",
    "more.txt": "d\n",
    "requirements-dev.txt": "pytest\n",
    "wheels/c.whl": "c",
    "libs/a/setup.cfg": "[options]\ninstall_requires = e\n[flake8]\nselect = E\n",
    "devices.yaml": "gpus: 1\n",
}


def check_after(name, old, new):
    write(**FILES)
    facts = {"python": "", "content_id": "", "dockerfile": "t.Dockerfile", "target": "cpu", "bound_to_app": []}
    built = Built(digests=digests_of(Path(), "t.Dockerfile"), **facts)
    write(**{name: FILES.get(name, "").replace(old, new)})
    assert Path(name).read_text() != FILES.get(name) or "\r" in new
    check_project(built, ".", "p:cpu")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("pyproject.toml", "['a']", "[\n  'a',  # why\n]\ndescription = 'x'"),
        ("pyproject.toml", "true", "false"),
        ("requirements.txt", "b==1", "# why\n\nb==1  # so"),
        ("requirements.txt", "\n", "\r\n"),
        ("uv.lock", "version", "# note\nversion"),
        ("libs/a/setup.cfg", "select = E", "select = F"),
        ("devices.yaml", "1", "2"),
        ("train.py", "", "print()"),
    ],
)
def test_a_comment_or_another_tools_setting_is_no_change(name, old, new):
    check_after(name, old, new)


@pytest.mark.parametrize(
    ("name", "old", "new", "named"),
    [
        ("pyproject.toml", "['a']", "['a', 'z']", "pyproject.toml"),
        ("pyproject.toml", "['a']", "['a']\nscripts.go = 'p:go'", "pyproject.toml"),
        ("uv.lock", "1", "2", "uv.lock"),
        ("t.Dockerfile", "=a", "=b", "t.Dockerfile"),
        ("more.txt", "d", "d==2", "more.txt"),
        ("requirements-dev.txt", "pytest", "pytest<8", "requirements-dev.txt"),
        ("wheels/c.whl", "c", "rebuilt", "wheels/c.whl"),
        ("libs/a/setup.cfg", "= e", "= f", "libs/a/setup.cfg"),
        ("environment.yml", "", "dependencies: [gdal]", "environment.yml"),
        ("devices.yaml", "gpus: 1", "deploy: {system_packages: [ffmpeg]}", "deploy.system_packages"),
    ],
)
def test_a_change_to_the_dependencies_stops_the_job_with_the_build_command(name, old, new, named):
    with pytest.raises(SpecError) as raised:
        check_after(name, old, new)
    assert raised.value.cause == f"the image was built before a change to {named}"
    assert "`docker build -f t.Dockerfile --target cpu -t p:cpu .`" in raised.value.fix
