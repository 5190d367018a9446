"""The reference pages list what the code has, and every link leads somewhere."""

import re

import pytest

import tflaunch
from tests.docs import reference
from tests.docs.guides import PAGES
from tests.support import ROOT
from tflaunch.protocol import errors
from tflaunch.render.manifest import RENDERERS
from tflaunch.spec.model import Spec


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


@pytest.mark.parametrize("path", reference.REFERENCE, ids=lambda path: path.name)
def test_the_generated_tables_are_up_to_date(path):
    assert path.read_text() == reference.renewed(path.read_text()), "run `python -m tests.docs.reference`"


def test_every_key_is_in_a_table():
    assert [name for name, *_ in reference.keys(Spec) if f"| `{name}` |" not in page("spec")] == []


def test_the_page_has_every_target_and_status():
    assert [target for target in RENDERERS if f"`{target}`" not in page("commands")] == []
    statuses = {getattr(error, "status", errors.BYSTANDER_STATUS) for error in vars(errors).values()}
    assert {int(row[0]) for row in rows(section("commands", "Exit statuses"))[1:]} == statuses


def test_the_page_has_every_variable_and_no_other():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    variable = re.compile(r"TFLAUNCH_[A-Z_]+")
    assert set(variable.findall(page("commands"))) == set(variable.findall(source))


def test_the_page_has_every_public_name():
    assert [name for name in tflaunch.__all__ if f"tflaunch.{name}" not in page("commands")] == []


def test_the_changelog_starts_with_this_version():
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == tflaunch.__version__
