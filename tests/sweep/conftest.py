from tests.jobs.conftest import two  # noqa: F401
