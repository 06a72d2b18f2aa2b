"""A short chaos run: one fault of every kind. `make chaos` is the long one."""

import sys

import pytest

from benchmarks import testnet
from chaos.trial import KINDS
from support.jobs import require


@pytest.mark.alone
@pytest.mark.timeout(600)
def test_no_fault_causes_a_hang_a_wrong_result_or_a_leftover(sandbox):
    require(testnet.obstacle() is None, testnet.obstacle())
    run = sandbox.start([sys.executable, "-m", "chaos", "--faults", len(KINDS)])
    assert f"{len(KINDS)} faults" in run.expect(0, seconds=580)
