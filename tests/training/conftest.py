import pytest

from tests.support import samples


@pytest.fixture
def gpt(tmp_path):
    return samples.gpt(tmp_path)


@pytest.fixture
def classify(tmp_path):
    return samples.classify(tmp_path)
