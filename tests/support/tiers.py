"""Parameters that only `make test-slow` runs."""

import pytest


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def quick_only(quick, among):
    """All of `among` as parameters, of which those not in `quick` are slow."""
    assert all(each in among for each in quick), quick
    return [each if each in quick else slow(each) for each in among]


# For a test whose subject lies above the transport.
TRANSPORTS = ["shm", slow("ucx")]
