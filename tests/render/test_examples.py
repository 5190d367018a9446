"""The examples in compose/ and k8s/ are what their specs render."""

import shlex

import pytest
import yaml

from tests.support import ROOT
from tflaunch.render.header import HEADER
from tflaunch.spec.load import SpecOptions, load_spec

WRITTEN_BY_HAND = {"compose/shared-card/compose.yaml", "k8s/workers/claim.yaml"}
MANIFESTS = sorted(
    {
        str(path.relative_to(ROOT))
        for folder in ("compose", "k8s")
        for path in (ROOT / folder).rglob("*.yaml")
        if path.name not in ("devices.yaml", "kustomization.yaml")
    }
    - WRITTEN_BY_HAND
)


@pytest.mark.parametrize("name", MANIFESTS)
def test_the_example_has_not_drifted(command, monkeypatch, name):
    path = ROOT / name
    first_line = path.read_text().splitlines()[0]
    assert first_line.startswith(HEADER)
    monkeypatch.chdir(path.parent)
    done = command(*shlex.split(first_line.removeprefix(HEADER))[1:], "--check")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", MANIFESTS)
def test_the_example_draws_no_warning_beside_the_images_own_spec(monkeypatch, name):
    *_, document = yaml.safe_load_all((ROOT / name).read_text())
    if "services" in document:
        texts = [service["environment"]["TFLAUNCH_SPEC_YAML"] for service in document["services"].values()]
    else:
        texts = [document["spec"]["template"]["spec"]["containers"][0]["env"][0]["value"]]
    monkeypatch.chdir(ROOT / "app")
    assert {load_spec(SpecOptions(), {"TFLAUNCH_SPEC_YAML": text}).warnings for text in texts} == {()}
