"""The docs name every key and link to what exists."""

import re

import pytest

from tests.docs.guides import PAGES
from tests.support import ROOT
from tflaunch.spec.kinds import Kind
from tflaunch.spec.model import Spec
from tflaunch.spec.section import keys_of


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())
    ):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_key_is_in_the_docs():
    def names(section):
        for key, (kind, _) in keys_of(section).items():
            yield from [key] if isinstance(kind, Kind) else names(kind)

    written = "".join((ROOT / "docs" / page).read_text() for page in ("spec.md", "deploy.md"))
    assert [key for key in names(Spec) if not re.search(rf"[`.]{key}`", written)] == []
