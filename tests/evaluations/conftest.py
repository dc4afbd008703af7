import pytest

from tests.support.evaluated import EvaluatedSweep


@pytest.fixture
def sweep(folder):
    return EvaluatedSweep(folder)
