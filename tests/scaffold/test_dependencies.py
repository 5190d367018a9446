"""From a project's files to the lists that its image installs."""

import runpy
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from tflaunch.render.dependencies.find import find_dependencies
from tflaunch.render.dependencies.layers import write_lists
from tflaunch.render.dependencies.versions import BASES, RELEASES, SERIES, choose, launcher_requirements

from tests.in_process import write
from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("command")
HASH = f"--hash=sha256:{'0' * 64}"
CLEAN = "tensorflow==2.19.0\npandas==2.2.3\n"
PROJECT = "[project]\nname = 'p'\n"
POETRY = "[tool.poetry]\nname = 'p'\n[tool.poetry.dependencies]\n"
LOCKED = "[[package]]\nname = 'tensorflow'\nversion = "
COMPUTED = "setup(install_requires=['pandas'] + more)"
NEWEST = str(max(RELEASES))


def lists(files, own_base=False):
    write(**{f"p/{name}": text for name, text in files.items()})
    found = find_dependencies(Path("p"))
    write_lists(found, None if own_base else choose(found), Path("lists"))
    launcher = [str(entry.requirement) for entry in launcher_requirements()]
    texts = {path.stem: path.read_text().splitlines() for path in Path("lists").rglob("*.txt")}
    return {name: [line for line in lines if line not in launcher] for name, lines in texts.items()}


@pytest.mark.parametrize(
    "files",
    [
        {"requirements.txt": CLEAN.replace("\n", "\r\n").encode("utf-16")},
        {"requirements.txt": CLEAN.encode("utf-8-sig")},
        {"requirements.txt": b"# caf\xe9\n TensorFlow[and_cuda] == 2.19.0  # why\npandas==\\\n2.2.3\ntflaunch[cuda]"},
        {"requirements.txt": f"{CLEAN}tensorflow-intel==2.19.0\npywin32==306"},
        {"requirements.txt": "-r deps/a.txt", "deps/a.txt": "--requirement=b.txt", "deps/b.txt": CLEAN},
        {"requirements.txt": "tensorflow\npandas==2.2.3\n-cpins.txt", "pins.txt": "tensorflow==2.19.0"},
        {"requirements.txt": f"{CLEAN}tensorflow-macos==2.13.0; sys_platform == 'darwin'"},
        {"requirements/base.txt": CLEAN, "requirements/dev.txt": "-r base.txt\npytest"},
        {"requirements/base.txt": "tensorflow==2.19.0", "requirements/ml.txt": "-r base.txt\npandas==2.2.3"},
        {"requirements-gpu.txt": CLEAN, "requirements-cpu.txt": "tensorflow-cpu", "environment.yml": ""},
        {"pyproject.toml": f"{PROJECT}dependencies = {CLEAN.split()}"},
        {
            "pyproject.toml": f"{PROJECT}dependencies = ['pandas==2.2.3']\n"
            "optional-dependencies.gpu = ['tensorflow==2.19']"
        },
        {
            "pyproject.toml": f"{PROJECT}dependencies = ['tensorflow>=2.16', 'pandas==2.2.3']",
            "uv.lock": "[[package]]\nname = 'tensorflow'\nversion = '2.19.0'",
        },
        {
            "pyproject.toml": f"{PROJECT}dynamic = ['dependencies']\n"
            "[tool.setuptools.dynamic]\ndependencies.file = 'a.in'",
            "a.in": CLEAN,
        },
        {"pyproject.toml": f"{POETRY}python = '^3.10'\ntensorflow = {{version = '2.19.0'}}\npandas = '2.2.3'"},
        {"setup.cfg": "[options]\ninstall_requires =\n  tensorflow==2.19.0\n  pandas==2.2.3", "setup.py": "setup()"},
        {"setup.py": f"NEEDS = {CLEAN.split()}\nsetuptools.setup(install_requires=NEEDS, version=read())"},
        {
            "requirements.txt": "-e .[all]",
            "pyproject.toml": f"{PROJECT}[project.optional-dependencies]\nall = ['p[ml]']\nml = {CLEAN.split()}",
        },
        {"Requirements.txt": CLEAN},
        {"requirements.txt": "tensorflow\npandas==2.2.3", "uv.lock": f"{LOCKED}'2.19.0'"},
        {
            "pyproject.toml": f"{PROJECT}dependencies = ['tensorflow', 'pandas==2.2.3']",
            "uv.lock": f"""{LOCKED}'2.18.0'\nresolution-markers = ["python_full_version < '3.10'"]\n"""
            f"""{LOCKED}'2.19.0'\nresolution-markers = ["os_name == 'nt'", "python_full_version >= '3.10'"]""",
        },
        {
            "pyproject.toml": f"{POETRY}pandas = '2.2.3'\n"
            "tensorflow = [{version = '2.15.1', python = '3.10'}, {version = '2.19.0', python = '3.11'}]"
        },
        {"app/requirements.txt": CLEAN, "docs/requirements.txt": "sphinx", "pyproject.toml": "[tool.ruff]"},
        {"requirements-gpu.txt": CLEAN, "requirements-conda.txt": "pandas=2.2.3=py311_0"},
        {"requirements.txt": f"{CLEAN}pkg_resources==0.0.0\npyobjc-core==10"},
        {"requirements.txt": f"{CLEAN}-e git+ssh://git@example.com/p.git@1a2b#egg=p", "pyproject.toml": PROJECT},
        {
            "pyproject.toml": f"{PROJECT}[project.optional-dependencies]\n"
            f"dev = ['p[ml]', 'pytest']\nml = {CLEAN.split()}"
        },
        {
            "pyproject.toml": f"{PROJECT}dependencies = ['tensorflow==2.19.0']\n[dependency-groups]\n"
            "data = ['pandas==2.2.3']\ntrain = [{include-group = 'data'}]"
        },
        {"pyproject.toml": f"{POETRY}[tool.poetry.group.ml.dependencies]\ntensorflow = '2.19.0'\npandas = '2.2.3'"},
        {"requirements.txt": "./libs/a", "libs/a/setup.py": f"setup(install_requires={CLEAN.split()})"},
    ],
)
def test_each_way_to_write_them_gives_the_same_image(files):
    made = lists(files)
    assert (made["tensorflow"], made["requirements"]) == (["tensorflow==2.19.0"], ["pandas==2.2.3"])


@pytest.mark.parametrize(
    ("requirements", "tensorflow", "python"),
    [
        ("", NEWEST, "3.13"),
        ("tensorflow>=2.12", NEWEST, "3.13"),
        ("tensorflow[and-cuda]==2.15.0", "2.15.0", "3.11"),
        ("tensorflow==2.15.0.post1", "2.15.0.post1", "3.11"),
        ("tensorflow~=2.16.0", "2.16.2", "3.11"),
        ("tensorflow>=2.10,<2.19,!=2.18.1", "2.18.0", "3.11"),
        ("tensorflow-cpu==2.20.*", "2.20.0", "3.13"),
        ("tensorflow==2.30.0", "2.30.0", "3.13"),
        ("tensorflow==2.17.1; python_version < '3.13'", "2.17.1", "3.11"),
        ("keras<3", "2.15.1", "3.11"),
        ("keras==3.10.0", "2.20.0", "3.13"),
        ("tensorflow\ntf_keras~=2.17.0", "2.17.1", "3.11"),
        ("numpy==1.26.4", NEWEST, "3.11"),
        ("protobuf==3.20.3", "2.19.1", "3.11"),
        ("tensorflow\ntensorflow-addons", "2.15.1", "3.11"),
        ("tensorflow==2.17.0\ntensorflow-addons", "2.17.0", "3.11"),
        ("tensorflow-io", NEWEST, "3.11"),
        ("tf-models-official", "2.20.0", "3.13"),
        ("tf-models-official==2.18.0", "2.18.1", "3.11"),
        ("tensorflow==2.19.0\nclick==8.1.7\ndocker==7.1.0", "2.19.0", "3.11"),
        ("opencv-python>4.10.0.84\nopencv-python<5\nsix<2\nsix<3", NEWEST, "3.13"),
    ],
)
def test_the_newest_tensorflow_that_fits_is_chosen(command, requirements, tensorflow, python):
    write(**{"requirements.txt": requirements})
    assert f"TensorFlow {tensorflow} on Python {python}\n" in command("init").stderr
    assert f"ARG BASE={BASES[python]}\n" in Path("Dockerfile").read_text()


@pytest.mark.parametrize(
    ("files", "python"),
    [
        ({"pyproject.toml": f"{PROJECT}requires-python = '>=3.12'", "requirements.txt": "tensorflow<2.20"}, "3.12"),
        ({"pyproject.toml": f"{POETRY}python = '~3.11'"}, "3.11"),
        ({".python-version": "3.9.14\n"}, "3.10"),
        ({"pyproject.toml": f"{POETRY}python = '>=3.9,<3.11'\ntensorflow = '2.15.1'"}, "3.10"),
        ({".venv/pyvenv.cfg": "home = /usr/bin\nversion_info = 3.12.3\n"}, "3.12"),
    ],
)
def test_the_projects_own_python_counts(command, files, python):
    write(**files)
    assert f" on Python {python}\n" in command("init").stderr


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"requirements.txt": "a\ntensorflow==2.12.0"}, ["tensorflow==2.12.0 (requirements.txt:2)", "--base IMAGE"]),
        ({"requirements.txt": "tensorflow==2.19.0\nkeras==2.15.0"}, ["keras==2.15.0 (requirements.txt:2)"]),
        (
            {"requirements.txt": "pandas==2.2.3", "pyproject.toml": f"{PROJECT}dependencies = ['pandas<2']"},
            ["pandas==2.2.3 (requirements.txt:1) and pandas<2 (pyproject.toml)"],
        ),
        ({"requirements.txt": "tf-nightly"}, ["not a release", "--base"]),
        ({"requirements.txt": "https://example.com/tensorflow-2.19.0-cp311-none-any.whl"}, ["not a release"]),
        ({"requirements.txt": "click==7.1.2"}, ["conflicts with tflaunch", "change it to click>="]),
        ({"requirements.txt": "pandas=2.2.3=py311_0"}, ["requirements.txt:1", "not a requirement"]),
        ({"requirements.txt": "-r gone.txt"}, ["requirements.txt:1: cannot find gone.txt"]),
        ({"requirements.txt": "-r a.txt", "a.txt": "-r requirements.txt"}, ["leads back"]),
        ({"requirements.txt": "-e ../other"}, ["outside the project"]),
        ({"requirements.txt": "six @ file:///croot/six_1/work"}, ["outside the project"]),
        ({"requirements.txt": "-e ."}, ["no pyproject.toml or setup.py"]),
        ({"requirements/a.txt": "", "requirements/b.txt": ""}, ["cannot tell", "`-r requirements/a.txt`"]),
        ({"environment.yml": "dependencies: [tensorflow]"}, ["environment.yml", "requirements.txt"]),
        ({"pyproject.toml": "[project"}, ["pyproject.toml", "Expected"]),
        ({"pyproject.toml": f"{PROJECT}dependencies = 'a'"}, ["pyproject.toml", "dependencies"]),
        ({"pyproject.toml": f"{PROJECT}dependencies = ['a']\n[[tool.uv.index]]\nurl = 'b'"}, ["uv export"]),
        ({"pyproject.toml": "project = 3"}, ["pyproject.toml", "project"]),
        ({"pyproject.toml": f"{PROJECT}requires-python = '==3.9.*'"}, ["Python ==3.9.*", "--base"]),
        ({"pyproject.toml": f"{POETRY}ours = {{version = '1', source = 'private'}}"}, ["ours", "poetry export"]),
        ({"pyproject.toml": f"{PROJECT}dependencies = ['a']\n[tool.uv.sources]\na.index = 'b'"}, ["uv export"]),
    ],
)
def test_what_cannot_be_built_is_refused_before_anything_is_written(command, files, said):
    write(**files)
    done = command("init")
    assert (done.returncode, [words for words in said if words not in done.stderr]) == (78, []), done.stderr
    assert {str(path) for path in Path().rglob("*") if path.is_file()} == set(files)


@pytest.mark.parametrize(
    ("name", "text", "pin"),
    [
        ("setup.py", "setup(install_requires=['tensorflow==2.17.0', 'pandas'] + more)", "==2.17.0"),
        ("setup.py", "setup(name='p', extras_require=dict(tf=['tensorflow >= 2.15, < 2.18']))", "<2.18,>=2.15"),
        ("requirements.lock", "-e file:.\ntensorflow==2.17.0", "==2.17.0"),
        ("constraints.txt", "tensorflow~=2.17.0\r\n".encode("utf-16"), "~=2.17.0"),
        ("requirements-gpu.txt", "tensorflow[and-cuda]==2.17.0", "==2.17.0"),
        ("requirements/tensorflow.txt", "tensorflow-cpu<2.18", "<2.18"),
        ("environment.yml", "dependencies:\n- conda-forge::tensorflow=2.17", "==2.17.*"),
        ("environment.yml", "dependencies:\n- tensorflow=2.17.0=cuda120", "==2.17.0"),
        ("Pipfile", '[packages]\ntensorflow = "==2.17.0"', "==2.17.0"),
        ("Pipfile.lock", '{"tensorflow": {\n"hashes": [],\n"version": "==2.17.0"}}', "==2.17.0"),
        ("uv.lock", '[[package]]\nname = "tensorflow"\nversion = "2.17.0"', "==2.17.0"),
    ],
)
def test_a_pin_that_the_build_would_not_read_stops_init_until_it_is_copied(command, name, text, pin):
    write(**{name: text, "requirements.txt": "tensorflow>=2.15", "train.py": ""})
    done = command("init")
    assert (done.returncode, f"{name} asks for tensorflow{pin} " in done.stderr) == (78, True), done.stderr
    write(**{"requirements.txt": f"tensorflow>=2.15\ntensorflow{pin}"})
    said = command("init").stderr
    assert ("has TensorFlow 2.17." in said, "docker compose" in said) == (True, True), said


@pytest.mark.parametrize(
    "files",
    [
        {"constraints.txt": f"tensorflow=={NEWEST}\n# tensorflow==2.17.0\ntensorflow-hub==0.16.1\ntensorflow>=2.*"},
        {"requirements-mac.txt": "tensorflow==2.16.1", "constraints.txt": "tensorflow==2.16.1; sys_platform=='win32'"},
        {"requirements.txt": "tensorflow\ntensorflow==2.16.1; python_version < '3.10'"},
        {"setup.py": "setup(description='For TensorFlow 2.0')", "environment.yml": "name: tensorflow2.10"},
        {"requirements.txt": "tensorflow>=2.18", "environment.yml": "- tensorflow=2.10"},
        {"requirements.txt": f"tensorflow=={NEWEST}", "environment.yml": "- tensorflow=2.17"},
    ],
)
def test_a_pin_that_agrees_or_does_not_hold_stops_nothing(command, files):
    write(**{"requirements.txt": "tensorflow"} | files)
    assert f"has TensorFlow {NEWEST} " in command("init").stderr


def test_numpy_2_is_kept_from_a_tensorflow_that_cannot_import_it():
    held_for = runpy.run_path(str(ROOT / "requirements/install.py"))["held_for"]
    versions = ("2.10.1", "2.14.0+nv23.11", "2.18.0", NEWEST)
    assert ["numpy<2" in held_for("tensorflow", {"tensorflow": each}) for each in versions] == [1, 1, 0, 0]


def test_hashes_cuda_pins_indexes_and_archives_reach_their_layers():
    index, git = "--extra-index-url https://example.com/simple", "git+https://example.com/a.git@v1#egg=a"
    lines = [
        f"{name} \\\n    {HASH}" for name in (f"tensorflow[and-cuda]=={NEWEST}", "nvidia-nccl-cu12==2.31.0", "six==1")
    ]
    lines += [index, f"-e {git}", "wheels/b-1-py3-none-any.whl", "-c pins.txt"]
    made = lists({"requirements.txt": "\n".join(lines), "wheels/b-1-py3-none-any.whl": "b", "pins.txt": "c[d]<2"})
    assert made == {
        "tensorflow": [index, f"tensorflow=={NEWEST} {HASH}"],
        "cuda": [index, f"nvidia-nccl-cu12==2.31.0 {HASH}"],
        "system": ["git"],
        "hashed": [index, f"six==1 {HASH}"],
        "requirements": [index, "six==1", git, "./wheels/b-1-py3-none-any.whl"],
        "constraints": ["c<2"],
        "code": [],
    }
    assert Path("lists/app/wheels/b-1-py3-none-any.whl").read_text() == "b"


def test_poetrys_constraints_become_pips():
    table = """
        a = "^1.2.3"
        b = "^0.2"
        c = "~1.2.3"
        d = ">= 1, < 3"
        e = {version = "*", extras = ["x"], python = "<3.12", platform = "linux"}
        f = {git = "https://example.com/f.git", tag = "v1"}
        g = {version = "1.*", optional = true}
    """
    expected = ["a>=1.2.3,<2", "b>=0.2,<0.3", "c>=1.2.3,<1.3", "d>=1,<3"]
    expected += [
        "e[x]; python_version < '3.12' and sys_platform == 'linux'",
        "f @ git+https://example.com/f.git@v1",
    ]
    assert lists({"pyproject.toml": POETRY + table})["requirements"] == [str(Requirement(line)) for line in expected]


@pytest.mark.parametrize(
    ("files", "code"),
    [
        ({"pyproject.toml": f"[build-system]\n{PROJECT}", "train.py": ""}, []),
        ({"pyproject.toml": f"[build-system]\n{PROJECT}", "src/p/a.py": ""}, ["--no-deps ."]),
        ({"pyproject.toml": PROJECT, "src/p/a.py": ""}, []),
        ({"pyproject.toml": f"[build-system]\n{POETRY}", "src/train.py": ""}, []),
        ({"setup.py": "a = ['b']\na += c\nsetup(install_requires=a)"}, ["--deps ."]),
        ({"setup.py": COMPUTED, "requirements.txt": "tensorflow==2.15.1\npytest"}, ["--deps ."]),
        ({"setup.py": COMPUTED, "demo/requirements.txt": "gradio"}, ["--deps ."]),
        ({"setup.py": "setup(install_requires=read('app', 'requirements.txt'))", "app/requirements.txt": "a"}, []),
    ],
)
def test_the_project_is_installed_where_it_needs_to_be(files, code):
    assert lists(files)["code"] == code


def test_extras_that_are_left_out_are_named(command):
    extras = "gpu = ['tensorflow']\ncpu = ['tensorflow']\nplots = ['seaborn']\ntest = ['pytest']"
    write(**{"pyproject.toml": f"{PROJECT}[project.optional-dependencies]\n{extras}"})
    said = command("init").stderr
    assert "has the optional dependencies [gpu]" in said
    assert "did not install the optional dependencies [plots]" in said


def test_the_locks_are_not_used_on_a_python_that_they_are_not_for():
    assert lists({"pyproject.toml": f"{PROJECT}requires-python = '<3.11'"})["tensorflow"] == [f"tensorflow=={NEWEST}"]


def test_every_profiles_system_packages_are_installed():
    spec = "deploy: {system_packages: [libgl1]}\nprofiles: {video: {deploy: {system_packages: ffmpeg}}}"
    assert lists({"devices.yaml": spec})["system"] == ["ffmpeg", "libgl1"]


def test_a_base_image_gets_tensorflow_and_cuda_as_the_project_wrote_them():
    made = lists({"requirements.txt": "tensorflow[and-cuda]==2.14.1\nnvidia-nccl-cu12"}, own_base=True)
    assert (made["tensorflow"], made["requirements"]) == (["tensorflow[and-cuda]==2.14.1"], ["nvidia-nccl-cu12"])


def test_the_newest_row_is_the_locked_tensorflow_and_says_what_it_needs():
    assert lists({"requirements.txt": f"tensorflow=={NEWEST}"})["tensorflow"] == []
    needs = {each.name: each.specifier for each in map(Requirement, metadata.requires("tensorflow"))}
    row = SERIES[NEWEST.rpartition(".")[0]]
    assert all(needs[name] == SpecifierSet(getattr(row, name)) for name in ("keras", "numpy", "protobuf"))


def test_cuda_wheels_are_those_that_the_installed_tensorflow_names():
    cuda_wheels = runpy.run_path(str(ROOT / "requirements/install.py"))["cuda_wheels"]
    extra = [
        "nvidia-cublas-cu12 (==12.2.5.6)",
        "nvidia-cudnn-cu12<10.0,>=9.3",
        "nvidia-nccl-cu12==2.16.5",
        "tensorrt==8",
    ]
    required = ["numpy", *(f"{line} ; extra == 'and-cuda'" for line in extra)]
    assert cuda_wheels(required, (ROOT / "requirements/cuda.lock").read_text(), ["nvidia-nccl-cu12==2.19.3"]) == [
        *("nvidia-cublas-cu12==12.2.5.6", "nvidia-cudnn-cu12<10.0,>=9.3,<=9.10.2.21", "nvidia-nccl-cu12==2.19.3")
    ]
