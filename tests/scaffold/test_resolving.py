"""From a project's files to its image's lists, with the real tools. The quick tests use an index of empty wheels."""

import hashlib
import os
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.in_process import write
from tests.support import BIN
from tflaunch.protocol.errors import SpecError
from tflaunch.scaffold.build.layers import write_layers
from tflaunch.scaffold.build.resolve import Resolver
from tflaunch.scaffold.build.uv import Uv
from tflaunch.scaffold.declared import find_declared

CUDA = ("nvidia-cudnn-cu12>=9", "nvidia-curand-cu12")
PACKAGES = {
    **{f"tensorflow-{v}": ["numpy", *(f"{n}; extra == 'and-cuda'" for n in CUDA)] for v in ("2.19.0", "2.22.1")},
    **dict.fromkeys(("tensorflow-2.13.0", "tensorflow_cpu-2.19.0"), ("numpy",)),
    **dict.fromkeys(("numpy-1.26.4", "numpy-2.0.0", "pandas-2.2.3", "pandas-3.0.0", "pytest-9.0", "click-7.1.2"), ()),
    **dict.fromkeys(("nvidia_cudnn_cu12-9.1", "nvidia_cudnn_cu12-9.2", "nvidia_curand_cu12-10.0"), ()),
}
PROJECT = "[project]\nname = 'p'\nversion = '1'\nrequires-python = '>=3.10'\n"
CLEAN = "tensorflow==2.19.0\npandas==2.2.3\n"


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    root = tmp_path_factory.mktemp("index")
    for stem, requires in PACKAGES.items():
        name, version = stem.split("-")
        file = root / name.replace("_", "-") / f"{stem}-py3-none-any.whl"
        file.parent.mkdir(exist_ok=True)
        fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", "Provides-Extra: and-cuda"]
        with zipfile.ZipFile(file, "w") as wheel:
            wheel.writestr(f"{stem}.dist-info/METADATA", "\nRequires-Dist: ".join(["\n".join(fields), *requires]))
            wheel.writestr(f"{stem}.dist-info/RECORD", "")
        with (file.parent / "index.html").open("a") as page:
            page.write(f'<a href="{file.name}#sha256={hashlib.sha256(file.read_bytes()).hexdigest()}">{file.name}</a>')
    return root


class Build:
    def __init__(self, root):
        self.root, self.count = root, 0

    def uv(self):
        self.count += 1
        (scratch := self.root / f"scratch-{self.count}").mkdir()
        return Uv(sys.executable, self.root / "p", scratch)

    def write(self, files):
        write(**{f"p/{name}": text for name, text in files.items()})
        return self

    def layers(self, installed=None, tested=(), with_tests=True):
        """The versions in each layer. `installed` stands for a base image of the user's own."""
        uv = self.uv()
        uv.installed = installed or []
        resolver = Resolver(uv, find_declared(uv.root), tested, installed is not None)
        self.lists = uv.scratch / "lists"
        write_layers(resolver, resolver.resolve(with_tests), self.lists)
        files = {str(path.parent.relative_to(self.lists)): path for path in self.lists.rglob("pylock.toml")}
        pins = {name: tomllib.loads(path.read_text())["packages"] for name, path in files.items()}
        return {name: {pin["name"]: pin.get("version") for pin in each} for name, each in pins.items()}

    def refusal(self, **options):
        with pytest.raises(SpecError) as raised:
            self.layers(**options)
        return str(raised.value)


@pytest.fixture
def online(command, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")
    monkeypatch.setenv("UV_SYSTEM_CERTS", "1")
    return Build(tmp_path)


@pytest.fixture
def build(online, index, tmp_path, monkeypatch):
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.as_uri())
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("PIP_INDEX_URL", raising=False)
    return online


@pytest.mark.parametrize(
    "files",
    [
        {"requirements.txt": CLEAN.replace("\n", "\r\n").encode("utf-16")},
        {"requirements.txt": CLEAN.encode("utf-8-sig")},
        {"requirements.txt": b"# caf\xe9\n TensorFlow[and_cuda] == 2.19.0  # why\npandas==\\\n2.2.3\ntflaunch[cuda]"},
        {"requirements.txt": f"{CLEAN}tensorflow-intel==2.19.0\npywin32==306\npkg_resources==0.0.0"},
        {"requirements.txt": "tensorflow-macos==2.19.0\npandas==2.2.3"},
        {"requirements.txt": "-r deps/a.txt", "deps/a.txt": "--requirement=b.txt", "deps/b.txt": CLEAN},
        {"requirements.txt": "pandas==2.2.3\n-c pins.txt", "pins.txt": "tensorflow==2.19.0"},
        {"requirements.txt": f"{CLEAN}tensorflow-macos==2.13.0; sys_platform == 'darwin'"},
        {"pyproject.toml": f"{PROJECT}dependencies = ['tensorflow-cpu==2.19.0', 'pandas==2.2.3', 'tflaunch']"},
        {"requirements.lock": CLEAN, "pyproject.toml": f"{PROJECT}dependencies = ['tensorflow']"},
        {"pyproject.toml": f"{PROJECT}[project.optional-dependencies]\ngpu = {CLEAN.split()}"},
        {"pyproject.toml": f"{PROJECT}[dependency-groups]\na = {CLEAN.split()}\ntrain = [{{include-group = 'a'}}]"},
    ],
)
def test_each_way_to_write_them_gives_the_same_image(build, files):
    layers = build.write(files).layers()
    assert layers["tensorflow"] == {"tensorflow": "2.19.0"}
    assert layers["app"] == {"numpy": "2.0.0", "pandas": "2.2.3"}
    assert layers["cudnn"] == {"nvidia-cudnn-cu12": "9.2"}


def test_a_project_that_pins_nothing_gets_the_newest_tensorflow_and_the_tested_rest(build):
    layers = build.write({"requirements.txt": "click<8"}).layers(tested=["numpy==1.26.4\nnvidia-cudnn-cu12==9.1"])
    assert layers["tensorflow"] == {"tensorflow": "2.22.1"}
    assert layers["app"] == {"click": "7.1.2", "numpy": "1.26.4"}
    assert layers["cudnn"] == {"nvidia-cudnn-cu12": "9.1"}
    assert layers["cuda/unused"] == {"nvidia-curand-cu12": "10.0"}


def test_a_tensorflow_without_cuda_wheels_keeps_numpy_1_and_stops_only_the_gpu_target(build):
    assert build.write({"requirements.txt": "tensorflow==2.13.0"}).layers()["app"] == {"numpy": "1.26.4"}
    assert "init --base" in (build.lists / "cudnn/problem.txt").read_text()


def test_the_hashes_of_a_requirements_file_are_checked(build, index):
    right = hashlib.sha256((index / "pandas/pandas-2.2.3-py3-none-any.whl").read_bytes()).hexdigest()
    assert "pandas" in build.write({"requirements.txt": f"pandas==2.2.3 \\\n --hash=sha256:{right}"}).layers()["app"]
    wrong = build.write({"requirements.txt": f"pandas==2.2.3 --hash=sha256:{'0' * 64}"})
    assert "no file of pandas 2.2.3 has a hash that the project lists" in wrong.refusal()


def test_a_wheel_in_the_project_travels_with_its_layer(build, index):
    name = "click-7.1.2-py3-none-any.whl"
    build.write(
        {"requirements.txt": f"wheels/{name}", f"wheels/{name}": (index / "click" / name).read_bytes()}
    ).layers()
    assert (build.lists / "app" / name).read_bytes() == (index / "click" / name).read_bytes()


def test_the_tests_packages_come_too_unless_they_conflict_or_are_turned_off(build, capfd):
    build.write({"requirements.txt": "pandas==2.2.3", "requirements-dev.txt": "-r requirements.txt\npytest"})
    assert "pytest" in build.layers()["app"]
    assert "pytest" not in build.layers(with_tests=False)["app"]
    assert "pytest" not in build.write({"requirements-dev.txt": "pytest\npandas>=3"}).layers()["app"]
    assert "lacks the packages for the project's tests" in capfd.readouterr().err


def locked_with_uv(build, pyproject):
    build.write({"pyproject.toml": PROJECT + pyproject}).uv().run("uv", "lock", "--resolution", "lowest")
    lock = Path("p/uv.lock")
    # As if newer releases had come out since.
    lock.write_text(lock.read_text().replace('[options]\nresolution-mode = "lowest"\n', ""))


def test_uvs_lock_is_obeyed_until_it_is_out_of_date(build):
    pyproject = "dependencies = ['tensorflow[and-cuda]>=2.22', 'pandas']\n[dependency-groups]\ndev = ['pytest']"
    locked_with_uv(build, pyproject)
    layers = build.layers()
    assert layers["app"] == {"numpy": "1.26.4", "pandas": "2.2.3", "pytest": "9.0"}
    assert layers["cudnn"] == {"nvidia-cudnn-cu12": "9.1"}
    assert layers["cuda"] == {"nvidia-curand-cu12": "10.0"}
    assert build.write({"requirements.txt": "click\npandas"}).layers()["app"] == layers["app"] | {"click": "7.1.2"}
    assert "requirements.txt disagrees with uv.lock" in build.write({"requirements.txt": "pandas==3.0.0"}).refusal()
    stale = {"requirements.txt": "", "pyproject.toml": PROJECT + pyproject.replace("pandas", "pandas>=3")}
    assert "run `uv lock`" in build.write(stale).refusal()


def test_one_of_a_locks_conflicting_extras_is_installed(build):
    extras = "[project.optional-dependencies]\nold = ['tensorflow==2.19.0']\nnew = ['tensorflow==2.22.1']\n"
    locked_with_uv(build, extras + "[tool.uv]\nconflicts = [[{extra = 'old'}, {extra = 'new'}]]")
    assert build.write({"devices.yaml": "deploy: {extras: old}"}).layers()["tensorflow"] == {"tensorflow": "2.19.0"}


def test_a_pylock_is_obeyed_until_it_lacks_what_the_project_asks_for(build):
    build.write({"pyproject.toml": f"{PROJECT}dependencies = ['tensorflow>=2.19', 'pandas']"})
    build.uv().run("uv", "pip", "compile", "--resolution", "lowest", "pyproject.toml", "-o", "pylock.toml")
    assert build.layers()["app"] == {"numpy": "1.26.4", "pandas": "2.2.3"}
    refusal = build.write({"pyproject.toml": f"{PROJECT}dependencies = ['pandas>=3']"}).refusal()
    assert "pylock.toml does not have pandas>=3" in refusal


def test_a_base_image_keeps_what_it_has_wherever_that_fits(build):
    installed = [("tensorflow_cpu", "2.17.0+nv25.2", ["numpy<2"]), ("numpy", "1.24.0", []), ("odd", "1.0-ubuntu!", [])]
    layers = build.write({"requirements.txt": "tensorflow[and-cuda]>=2.12\npandas"}).layers(installed)
    assert layers == {"tensorflow": {}, "app": {"pandas": "3.0.0"}}
    assert build.write({"requirements.txt": "numpy>=1.26"}).layers(installed)["app"] == {"numpy": "1.26.4"}
    refusal = build.write({"requirements.txt": "tensorflow==2.19.0"}).refusal(installed=installed)
    assert "the base image keeps its TensorFlow 2.17.0+nv25.2" in refusal


PIPFILE = "[packages]\nsix = '{}'\n[dev-packages]\npytest-order = '*'\n"
GROUPS = PROJECT + "dependencies = ['six{}']\n[dependency-groups]\ndev = ['pytest-order']\ndocs = ['docopt']\n"
POETRY = "[tool.poetry]\npackage-mode = false\n[tool.poetry.dependencies]\npython = '^3.10'\nsix = '{}'\n"
POETRY += "[tool.poetry.group.dev.dependencies]\npytest-order = '*'\n"
POETRY += "[tool.poetry.group.docs.dependencies]\ndocopt = '*'"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tool", "file", "text", "again"),
    [
        ("poetry", "pyproject.toml", POETRY, ["lock"]),
        ("pdm", "pyproject.toml", GROUPS, ["lock", "--update-reuse"]),
        ("pipenv", "Pipfile", PIPFILE, None),
    ],
)
@pytest.mark.full
def test_each_tool_exports_its_own_lock_and_refuses_a_stale_one(online, monkeypatch, tmp_path, tool, file, text, again):
    for name in ("WORKON_HOME", "POETRY_VIRTUALENVS_PATH"):
        monkeypatch.setenv(name, str(tmp_path / "environments"))
    uv = online.write({file: text.format("==1.15.0")}).uv()
    uv.run(uv.tool(tool), "lock")
    if again:  # The pin is then the lock's alone.
        online.write({file: text.format(">=1.15")})
        uv.run(uv.tool(tool), *again)
    app = online.layers()["app"]
    assert app["six"] == "1.15.0"
    assert "pytest" in app
    assert "docopt" not in app
    if tool == "pdm":  # As an older PDM wrote it.
        Path("p/pdm.lock").write_text(Path("p/pdm.lock").read_text().replace('_hash = "sha256:', '_hash = "sha256:0'))
        assert online.layers(with_tests=False)["app"]["six"] == "1.15.0"
    assert f"run `{tool} lock" in online.write({file: text.format(">=1.16")}).refusal()


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="NumPy 2.5 installs on this Python")
def test_a_pin_that_needs_another_python_names_the_base_to_use(online):
    online.write({"requirements.txt": "tensorflow\nnumpy>=2.5"})
    assert "`ARG BASE=debian:trixie-slim`" in online.refusal()


@pytest.mark.slow
def test_a_setup_py_is_run_for_its_list_and_its_extras(online):
    setup = "import setuptools\nsetuptools.setup(name='p', install_requires=['six==1.' + '15.0'], extras_require={})"
    extras = {"tf": ["tensorflow==2.19.0"], "test": ["pytest"], "docs": ["docopt"]}
    layers = online.write({"setup.py": setup.format(extras)}).layers()
    assert layers["tensorflow"] == {"tensorflow": "2.19.0"}
    assert layers["app"]["six"] == "1.15.0"
    assert {"pytest", "docopt"}.intersection(layers["app"]) == {"pytest"}
    assert "deploy.extras" in online.write({"setup.py": setup.format({"odd": extras["tf"]})}).refusal()
