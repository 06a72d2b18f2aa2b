import signal

import pytest

from support.processes import Sandbox

# A shell starts background commands with SIGINT ignored, which the tests' processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def sandbox(tmp_path):
    with Sandbox(tmp_path) as box:
        yield box
