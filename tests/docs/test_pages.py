"""The reference pages list what the code has, and every link leads somewhere."""

import functools
import re

import pytest

import tflaunch
from tests.docs.guides import PAGES
from tests.support import ROOT
from tflaunch.cli import COMMANDS
from tflaunch.cli.main import tflaunch as cli
from tflaunch.protocol import errors
from tflaunch.render.manifest import RENDERERS
from tflaunch.spec.kinds import Kind
from tflaunch.spec.load import SpecOptions, load_spec
from tflaunch.spec.model import Gpus, Spec
from tflaunch.spec.section import keys_of


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def section(name, heading):
    return re.search(rf"^## {heading}\n(.*?)(?=^## |\Z)", page(name), re.DOTALL | re.MULTILINE)[1]


def rows(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("| ")]


def links(path):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", path.read_text()):
        target, _, anchor = link.partition("#")
        yield (path.parent / target).resolve() if target else path, anchor


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for linked, anchor in links(path):
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_links_every_page():
    readme = ROOT / "README.md"
    assert {path.resolve() for path in PAGES if path != readme} <= {linked for linked, _ in links(readme)}


def dotted_keys(parent, prefix=""):
    for key, (kind, _) in keys_of(parent).items():
        yield from [prefix + key] if isinstance(kind, Kind) else dotted_keys(kind, f"{prefix}{key}.")


def documented_keys(name):
    """Each key in the page's tables of keys, with its cell under Default."""
    tables = re.findall(r"^\| Key \| Default \|.*\n((?:\|.*\n)+)", page(name), re.MULTILINE)
    return {key: default for keys, default, _ in rows("".join(tables)) for key in re.findall(r"`(.*?)`", keys)}


def test_the_pages_have_every_key_and_no_other():
    written = {*documented_keys("spec"), *(f"deploy.{key}" for key in documented_keys("deploy"))}
    assert written == set(dotted_keys(Spec))


@pytest.mark.parametrize(("key", "default"), documented_keys("spec").items())
def test_the_stated_default_is_the_default(key, default):
    def value_in(spec):
        return functools.reduce(getattr, key.split("."), spec)

    actual = value_in(Spec(gpus=Gpus()))
    if default:
        stated = load_spec(SpecOptions(settings=(f"{key}={default.strip('`')}",)), {}).spec
        assert value_in(stated) == actual
    else:
        assert actual in (None, (), {})


@pytest.mark.parametrize("name", COMMANDS)
def test_the_page_has_every_option_of_a_command_and_no_other(name):
    shared = [row for row in rows(section("commands", "Shared options")) if name in row[1].split(", ")]
    written = [flag for row in shared + rows(section("commands", name)) for flag in re.findall(r"`(-[\w-]+)", row[0])]
    actual = [flag for option in cli.get_command(None, name).params for flag in option.opts if flag.startswith("-")]
    assert sorted(written) == sorted(actual)


def test_the_page_has_every_command_target_and_status():
    assert set(re.findall(r"^## ([a-z]+)$", page("commands"), re.MULTILINE)) == set(COMMANDS)
    assert [target for target in RENDERERS if f"`{target}`" not in section("commands", "render")] == []
    statuses = {getattr(error, "status", errors.BYSTANDER_STATUS) for error in vars(errors).values()}
    assert {int(row[0]) for row in rows(section("commands", "Exit statuses"))[1:]} == statuses


def test_the_page_has_every_variable_and_no_other():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    variable = re.compile(r"TFLAUNCH_[A-Z_]+")
    assert set(variable.findall(page("environment"))) == set(variable.findall(source))


def test_the_page_has_every_public_name():
    assert [name for name in tflaunch.__all__ if f"tflaunch.{name}" not in page("python")] == []


def test_the_changelog_starts_with_this_version():
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == tflaunch.__version__
