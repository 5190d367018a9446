"""The table in docs/testing.md, and the ranges in the product, say what the matrix tests."""

import re

from tests.support import ROOT
from tests.versions.environments import ENVIRONMENTS
from tests.versions.matrix import NEWEST, NEWEST_PYTHON, OLDER
from tflaunch import releases
from tflaunch.releases import release_of

TABLE, RANGES = ((ROOT / f"docs/{name}.md").read_text() for name in ("testing", "start"))
PYTHON_IN_CI = re.search(r"image: python:([\d.]+)", (ROOT / ".github/workflows/checks.yaml").read_text())[1]
TESTED = (*OLDER, NEWEST_PYTHON, NEWEST)


def versions_of(release):
    python = ENVIRONMENTS[release.environment].python if release.environment else PYTHON_IN_CI
    return release.tensorflow.rpartition(".")[0], release.keras.rpartition(".")[0], python


def test_the_table_has_a_row_for_each_release_and_no_other():
    assert re.findall(r"(?m)^\| (2\.\d+) \| (\S+) \| (\S+) \|", TABLE) == list(map(versions_of, TESTED))


def test_both_ends_of_each_stated_range_are_tested():
    tensorflows = [release_of(each.tensorflow) for each in TESTED]
    assert releases.Tested(min(tensorflows), max(tensorflows)) == releases.TENSORFLOW
    kerases = [each.keras_release for each in TESTED if each.keras_release >= (3,)]
    assert releases.Tested(min(kerases), max(kerases)) == releases.KERAS
    assert f"TensorFlow {releases.TENSORFLOW}," in RANGES
    assert f"Keras {releases.KERAS}." in RANGES
