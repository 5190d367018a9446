"""`-o`, `--check`, and the text that `render` writes."""

import re
import resource
import shlex
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.laws import seeded
from tflaunch.render.documents import to_yaml, to_yaml_without_dollars
from tflaunch.render.header import HEADER
from tflaunch.spec.document import parse


def test_check_tells_a_fresh_file_from_a_stale_or_missing_one(command):
    def check(spec):
        return command.render(spec, "compose", "-o", "out/compose.yaml", "--check")

    assert check("gpus: 1").returncode == 1
    command.render("gpus: 1", "compose", "-o", "out/compose.yaml")
    file = Path("out/compose.yaml")
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert check("gpus: 1 # a comment changes nothing").returncode == 0
    before, stale = file.read_bytes(), check("gpus: 2")
    assert stale.returncode == 1
    assert "out of date" in stale.stderr
    assert file.read_bytes() == before


def test_standard_output_is_the_same_text(command):
    Path("compose.yaml").write_text(command.render("gpus: 1", "compose").stdout)
    assert command("render", "compose", "-o", "compose.yaml", "--check").returncode == 0


def test_a_failed_write_leaves_the_old_file_whole(cpu):
    cpu.write("compose.yaml", "old")

    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    env = {"PYTHONDONTWRITEBYTECODE": "1"}
    done = cpu.tflaunch("render", "compose", "-o", "compose.yaml", preexec_fn=little_room, env=env)
    assert done.returncode == 1
    assert "cannot write compose.yaml" in done.stderr
    assert {path.name: path.read_text() for path in cpu.dir.iterdir()} == {"compose.yaml": "old"}


def test_a_link_and_a_mode_survive(command):
    Path("real.yaml").touch(0o600)
    Path("link.yaml").symlink_to("real.yaml")
    command.render("gpus: 1", "k8s", "-o", "link.yaml")
    assert "kind: Job" in Path("real.yaml").read_text()
    assert Path("real.yaml").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "arguments", ["compose -o devices.yaml", "compose --check", "compose --dra", "k8s --cdi", "k8s a.py"]
)
def test_misuse_changes_nothing(command, arguments):
    assert command.render("gpus: 1", *arguments.split()).returncode == 2
    assert Path("devices.yaml").read_text() == "gpus: 1"


@pytest.mark.parametrize("target", ["compose", "k8s", "github", "gitlab"])
@pytest.mark.parametrize("words", [["b.py", "--gpus", "-o", "--", "", "null", "$A b"], ["-m", "b"], ["sh", "-c", "a"]])
def test_the_words_after_two_hyphens_replace_the_command_and_the_header_repeats_them(command, target, words):
    in_the_spec = command.render({"gpus": 1, "deploy": {"command": words}}, target).stdout
    header, _, body = command.render("{gpus: 1, deploy: {command: a.py}}", target, "--", *words).stdout.partition("\n")
    digest = re.compile(r"deploy.command: .*")
    assert digest.sub("", body) == digest.sub("", in_the_spec.partition("\n")[2])
    assert shlex.split(header.removeprefix(HEADER)) == ["tflaunch", "render", target, "--", *words]


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["--epochs", "5"], "start with the script"), (["-m"], "MODULE"), (["a.py", "\udcff"], "UTF-8")],
)
def test_words_that_are_no_command_are_refused(command, words, cause):
    assert cause in command.refusal("gpus: 1", "k8s", "--", *words)


def test_a_setting_cannot_break_out_of_the_header(command):
    [document] = command.documents("", "compose", "--set", "env.A=x\nname: y\u2028include: z")
    assert list(document) == ["services", "volumes"]


@seeded(300)
@given(st.text(st.characters(codec="utf-8") | st.sampled_from("$ \n:#\\'\"01ny-")))
def test_any_text_reads_back_the_same(text):
    document = {"value": text, "list": [text], "last": text}
    assert yaml.safe_load(to_yaml(document)) == document
    escaped = to_yaml_without_dollars(document)
    assert "$" not in escaped
    node = parse(escaped.encode(), "text").value["value"]
    assert node.value == text
    assert node.is_null is False


def test_rendering_over_a_file_says_which_command_keeps_its_options(command):
    def render(*options):
        return command.render("gpus: 1", "compose", "-o", "compose.yaml", *options).stderr

    options = ("--set", "env.A=1", "--", "a b.py", "--set", "x")
    kept = "tflaunch render compose -o compose.yaml --set env.A=1 -- 'a b.py' --set x\n"
    assert render(*options) == ""
    assert render("--check").endswith(kept)
    assert render("--set", "env.B=1", "--", "b.py").endswith(kept)
    assert render("--set", "env.B=2", "--gpus", "none", "--", "c.py") == ""


def test_a_file_and_its_override_keep_its_deploy_settings_until_they_are_replaced(command):
    def service(spec, name, *options):
        assert command.render(spec, "compose", "-o", name, *options).returncode == 0
        return yaml.load(Path(name).read_text(), yaml.BaseLoader)["services"]["train"]

    first = service("gpus: 1", "compose.yaml", "--set", "deploy.image=mine:1", "--set", "deploy.compose.code=.")
    assert service("gpus: 1", "compose.yaml") == first
    override = service("gpus: 1", "compose.override.yaml", "--gpus", "device=3")
    assert override["image"] == "mine:1"
    assert override["volumes"] == first["volumes"]
    assert service("gpus: 1", "compose.yaml", "--set", "deploy.image=mine:2")["image"] == "mine:2"
    assert service("{gpus: 1, deploy: {image: 'mine:3'}}", "compose.yaml")["image"] == "mine:3"
