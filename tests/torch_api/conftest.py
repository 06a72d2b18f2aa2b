import pytest

from support.jobs import running_job


def _job(layout, tmp_path_factory):
    with running_job(layout, tmp_path_factory.mktemp("torch")) as job:
        yield job
        if job.size:
            job.run(_destroy_group)


def _destroy_group():
    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture(scope="session")
def torch_pair(tmp_path_factory):
    """Two workers and two servers."""
    yield from _job("servers", tmp_path_factory)


@pytest.fixture(scope="session")
def torch_trio(tmp_path_factory):
    """Three workers on one host."""
    yield from _job("host", tmp_path_factory)


@pytest.fixture(scope="session")
def torch_cluster(tmp_path_factory):
    """Two nodes of two workers, and two servers, in network namespaces."""
    yield from _job("cluster", tmp_path_factory)
