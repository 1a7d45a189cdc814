import pytest
from hypothesis import settings

from tests.harness import Project

pytest.register_assert_rewrite("tests.reference")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    project.clean_up()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One project for a whole file, whose tests read the same runs."""
    project = Project(tmp_path_factory.mktemp("project"))
    yield project
    project.clean_up()
