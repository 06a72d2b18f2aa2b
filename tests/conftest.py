import pytest

from support.processes import Sandbox


@pytest.fixture
def sandbox(tmp_path):
    with Sandbox(tmp_path) as box:
        yield box
