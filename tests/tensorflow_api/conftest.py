"""TensorFlow is slow to start, so all modules that need it share one job for each layout."""

import pytest

from support.jobs import MAIN_LAYOUTS, running_job


@pytest.fixture(scope="session", params=MAIN_LAYOUTS)
def job(request, tmp_path_factory):
    quiet = {"TF_CPP_MIN_LOG_LEVEL": 2, "CUDA_VISIBLE_DEVICES": -1}
    with running_job(request.param, tmp_path_factory.mktemp("job"), quiet) as job:
        yield job
