"""Every public name and signature of the release still works, and the check would notice."""

import pytest

import byteps_like.horovod.tensorflow as hvd
import byteps_like.tensorflow as bps
from byteps_like.horovod.tensorflow import compression
from byteps_like.launcher import cli
from support.released_api import breakages, read_release, unpack_release


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    unpack_release(folder)
    return read_release(folder)


def test_nothing_of_the_release_is_broken(released):
    assert breakages(released) == []


@pytest.mark.parametrize(
    ("owner", "name", "path"),
    [
        (bps, "rank", "tensorflow:rank"),  # from a private module
        (hvd, "Average", "horovod.tensorflow:Average"),  # by a star import
        (compression, "Compressor", "horovod.tensorflow.compression:Compressor"),
        (bps.ProcessSet, "included", "tensorflow:ProcessSet.included"),
        (bps.Compression, "fp16", "tensorflow:Compression.fp16"),
        (cli, "main", "launcher.cli:main"),  # behind a link
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_removed_name_is_found(released, monkeypatch, owner, name, path):
    monkeypatch.delattr(owner, name)
    assert f"byteps_like.{path}: Public object was removed" in breakages(released)


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "path", "verdict"),
    [
        (hvd, "size_op", lambda name=None: 0, "horovod.tensorflow:size_op", "was removed"),
        (bps, "size_op", lambda name=None, process_set_id=0: 0, "tensorflow:size_op", "was moved"),
        (bps, "rank_op", lambda name="rank": 0, "tensorflow:rank_op", "default was changed"),
        (bps, "barrier", lambda process_set: 0, "tensorflow:barrier", "is now required"),
        (
            bps.MetricAverageCallback,  # it inherits its __init__
            "__init__",
            lambda self, device="": None,
            "tensorflow:MetricAverageCallback.__init__",
            "was removed",
        ),
        (
            hvd.SyncBatchNormalization,  # a function makes this class
            "__init__",
            lambda self, fused=True, **kwargs: None,
            "horovod.tensorflow:SyncBatchNormalization.__init__",
            "default was changed",
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_changed_signature_is_found(
    released, monkeypatch, owner, name, replacement, path, verdict
):
    monkeypatch.setattr(owner, name, replacement)
    found = [each for each in breakages(released) if each.startswith(f"byteps_like.{path}: ")]
    assert any(each.endswith(verdict) for each in found), found


def test_a_further_optional_argument_breaks_nothing(released, monkeypatch):
    monkeypatch.setattr(bps, "rank_op", lambda name=None, *, more=1: 0)
    assert breakages(released) == []
