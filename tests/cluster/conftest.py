import contextlib

import pytest

from tests.support import hosts


@pytest.fixture
def network(tmp_path):
    if not hosts.possible():
        pytest.skip("needs root, iproute2 and network namespaces")
    with contextlib.closing(hosts.Network(tmp_path)) as made:
        yield made
