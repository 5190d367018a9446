"""The repository's Dockerfile comes from Dockerfile.in. `python -m tests.scaffold.test_dockerfile` writes it again."""

from tests.support import ROOT
from tflaunch.scaffold.dockerfile import dockerfile

HEADING = "# Edit Dockerfile.in, not this file. Written by: python -m tests.scaffold.test_dockerfile\n"
REPOSITORY = {
    "tools": "requirements",
    "wheel": "--from=wheel /wheel/",
    "entrypoint": "entrypoint.py",
    "resolve": "@own_resolve",
    "record_flag": " --for-any-project",
    "name": "Dockerfile",
    "ignore_file": ".dockerignore",
    "code": "app/",
}


def own_dockerfile():
    return HEADING + dockerfile(["/app/train.py"], "debian:trixie-slim", layout=REPOSITORY)


def test_the_repositorys_dockerfile_is_the_template_filled_in():
    assert (ROOT / "Dockerfile").read_text() == own_dockerfile()


def test_the_files_that_init_copies_are_links_to_the_repositorys_own():
    copies = [path.name for path in (ROOT / "src/tflaunch/template").iterdir() if not path.is_symlink()]
    assert set(copies) - {"__pycache__"} == {"devices.yaml"}


def test_a_scripts_name_stays_text():
    assert dockerfile(['/app/@code "1".py'], "debian").count('CMD ["/app/@code \\"1\\".py"]\n') == 2


if __name__ == "__main__":
    (ROOT / "Dockerfile").write_text(own_dockerfile())
