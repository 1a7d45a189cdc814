import pytest

from tests.gpu.devices import give_gpus


@pytest.fixture
def project(project):
    return give_gpus(project)
