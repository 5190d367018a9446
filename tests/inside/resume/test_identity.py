"""Which stored checkpoint a fit takes."""

import pytest

from tflaunch import SpecError
from tflaunch.inside.job import Job
from tflaunch.inside.resume import format as checkpoint
from tflaunch.inside.resume import identity
from tflaunch.protocol.handoff import Handoff

FIT = {"line": 9, "source": "model.fit(x, y)", "input": [[8, 1]], "rates": ["0.1"], "sizes": [[2, 2]]}
OTHER_INPUT = FIT | {"input": [[8, 2]]}


@pytest.fixture
def claim(tmp_path):
    job, ledger = Job(Handoff([], {}, {}, raises=True)), tmp_path / "ledger"
    ledger.mkdir()

    def claim(fit, *stored):
        for number, (earlier, finished) in enumerate(stored):
            checkpoint.save(job, tmp_path / f"fit-{number}.ckpt", {"fit": earlier, "finished": finished})
        return identity.claim(job, tmp_path, ledger, fit)

    return claim


def test_equal_fits_of_one_run_have_a_file_each(claim):
    assert [claim(FIT), claim(FIT)] == ["fit-0.ckpt", "fit-1.ckpt"]


@pytest.mark.parametrize("edit", [{}, {"line": 12}, {"source": "model.fit(x, y, epochs=9)"}])
def test_a_fit_is_known_after_an_edit_above_it_or_in_it(claim, edit):
    assert claim(FIT | edit, (FIT, False)) == "fit-0.ckpt"


def test_a_finished_fit_that_the_rerun_skips_is_passed_over_for_good(claim):
    assert claim(FIT, (OTHER_INPUT, True), (FIT, False)) == "fit-1.ckpt"
    assert claim(OTHER_INPUT) == "fit-2.ckpt"


def test_another_fits_finished_file_is_left_with_a_warning(claim, capfd):
    assert claim(FIT, (OTHER_INPUT, True)) == "fit-1.ckpt"
    assert "starts afresh" in capfd.readouterr().err


def test_an_unfinished_file_resumes_with_other_input_but_not_with_another_rate(claim, capfd):
    with pytest.raises(SpecError, match="differs in its learning rate"):
        claim(FIT | {"rates": ["0.2"]}, (FIT, False))
    assert claim(OTHER_INPUT) == "fit-0.ckpt"
    assert "the input differs" in capfd.readouterr().err
