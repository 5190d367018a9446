"""The guides' commands work, and print what the guides show."""

import pytest

from tests.docs.guides import PAGES, Command, follow, matches, walkthroughs

WALKTHROUGHS = [
    pytest.param(found, id=f"{page.stem}-{number}", marks=[getattr(pytest.mark, name) for name in found.marks])
    for page in PAGES
    for number, found in enumerate(walkthroughs(page), 1)
]


@pytest.mark.parametrize("walkthrough", WALKTHROUGHS)
def test_a_guide_shows_what_its_commands_print(walkthrough, machine):
    results = list(follow(walkthrough, machine(walkthrough.host)))
    assert results
    faults = []
    for (command, status, output), following in zip(results, [*results[1:], None], strict=True):
        shows_status = following and following[0].line == "echo $?"
        if (status and not shows_status) or (command.shown is not None and not matches(command, output)):
            faults.append(f"$ {command.line}\n{output}[status {status}]")
    assert not faults, "\n\n".join(["these differ from the page:", *faults])


@pytest.mark.parametrize(
    ("shown", "output", "same"),
    [
        (["a  b"], "a b\n", True),
        (["a"], "a\nb\n", False),
        ([], "a\n", False),
        (["a", "...", "d"], "a\nb\nc\nd\n", True),
        (["a", "...", "d"], "a\nb\n", False),
        (["loss …"], "loss 0.5\n", True),
        (["pid 42 of 421"], "pid 7 of 421\n", True),
        (["pid 42 of 421"], "pid 7 of 71\n", False),
    ],
)
def test_only_what_a_page_leaves_open_may_differ(shown, output, same):
    assert matches(Command("", shown, varying=("42",)), output) == same
