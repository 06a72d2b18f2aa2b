"""A backup's files, without any framework: which copy is used, and which are deleted."""

import io
import json
import shutil
import subprocess
import sys
import warnings

import ml_dtypes
import numpy as np
import pytest

from byteps_like._training.backups import copies
from byteps_like._training.backups.archive import Archive, write_archive
from byteps_like._training.backups.copies import BackupError, Progress
from byteps_like._training.backups.folder import BackupFolder
from support.damage import DAMAGES, contents_of
from support.processes import DEADLINE, python

pytestmark = pytest.mark.filterwarnings("error")


def save(path, *epochs):
    for epoch in epochs:
        folder = BackupFolder(path)
        with folder.drafting() as draft:
            for name in (copies.STATE, copies.own_file(0)):
                with draft.creating(name) as file:
                    write_archive(file, [("values", np.arange(2000) + epoch)])
            draft.finish(Progress(epoch, 0, 1, None))
            folder.publish(draft)


def epoch_in(path):
    copy = BackupFolder(path).last_whole_copy()
    return copy and copy.progress.epoch


def names_in(path):
    return sorted(each.name for each in path.iterdir())


def test_arrays_of_every_kind_come_back_and_numpy_reads_them_without_pickles():
    arrays = {
        "a/0": np.float32([[1, -0.0], [np.nan, 3]]).T,
        "scalar": np.array(True),
        "none": np.zeros((0, 3), np.int64),
        "bfloat16": np.array([1.5, -2], ml_dtypes.bfloat16),
        "float8": np.array(0.5, ml_dtypes.float8_e4m3fn),
        "bytes": np.array([[b"", b"\xff\x00"]], object),
        "no bytes": np.array([], object),
        "text": np.array("ä", object),
    }
    write_archive(file := io.BytesIO(), arrays.items(), ["other"])
    archive = Archive(file)
    assert (list(archive.entries), archive.lacks) == (list(arrays), ["other"])
    for key, array in arrays.items():
        np.testing.assert_array_equal(archive.entries[key].read(), array, strict=True)
    with np.load(io.BytesIO(file.getvalue()), allow_pickle=False) as plain:
        assert all(plain[key].dtype.kind in "biuf" for key in arrays)


def test_the_format_imports_no_framework():
    script = "import sys, byteps_like._training.backups.store; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=DEADLINE)
    assert not {"tensorflow", "keras", "h5py"} & set(modules.split())


def test_one_earlier_copy_is_kept_and_other_files_are_left_alone(tmp_path):
    assert epoch_in(tmp_path / "nothing") is None
    (tmp_path / "backup-of-mine").mkdir()
    save(tmp_path, 1, 2, 3)
    assert names_in(tmp_path) == ["backup-000002", "backup-000003", "backup-of-mine", "latest"]
    assert epoch_in(tmp_path) == 3
    BackupFolder(tmp_path).delete()
    assert (names_in(tmp_path), epoch_in(tmp_path)) == (["backup-of-mine"], None)


def test_any_flipped_bit_of_the_record_is_blamed_on_the_record(tmp_path):
    save(tmp_path, 1)
    record = tmp_path / "backup-000001" / copies.PROGRESS
    whole = record.read_bytes()
    for place in range(len(whole)):
        record.write_bytes(
            whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :]
        )
        with pytest.raises(copies.DamageError, match=f"^{record} "):
            copies.checked(record.parent)


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_copy_outlasts_later_saves_and_the_end_and_misleads_no_later_run(
    tmp_path, damage
):
    save(tmp_path, 1, 2)
    DAMAGES[damage](file := tmp_path / "backup-000002" / copies.STATE, np.random.default_rng(0))
    damaged, folder = contents_of(file.parent), BackupFolder(tmp_path)
    with pytest.warns(UserWarning, match=f"{file} .* last whole copy, .*000001"):
        assert folder.last_whole_copy().progress.epoch == 1
    with pytest.warns(UserWarning, match="set aside"):
        save(tmp_path, 2)
    assert names_in(tmp_path) == ["backup-000001", "backup-000002", "backup-000003", "latest"]
    save(tmp_path, 3, 4)
    assert epoch_in(tmp_path) == 4
    folder.delete()
    assert names_in(tmp_path) == ["backup-000002"]
    with pytest.warns(UserWarning, match="begins afresh.*backup-000002"):
        assert epoch_in(tmp_path) is None
    save(tmp_path, 1)
    assert epoch_in(tmp_path) == 1
    assert contents_of(file.parent).items() >= damaged.items()


def test_a_copy_with_a_file_of_the_users_is_not_deleted(tmp_path):
    save(tmp_path, 1)
    (notes := tmp_path / "backup-000001" / "notes").write_text("mine")
    with pytest.warns(UserWarning, match="notes is no part of a backup"):
        BackupFolder(tmp_path).delete()
    assert notes.exists()


def test_a_copy_that_is_gone_is_no_fresh_start(tmp_path):
    save(tmp_path, 1, 2)
    shutil.rmtree(tmp_path / "backup-000002")
    with pytest.warns(UserWarning, match="backup-000002, which .* names, is missing"):
        assert epoch_in(tmp_path) == 1
    shutil.rmtree(tmp_path / "backup-000001")
    with pytest.raises(BackupError, match=r"backup-000002, which .* names, is missing"):
        epoch_in(tmp_path)


def test_a_later_format_is_refused_although_an_earlier_copy_is_whole(tmp_path):
    save(tmp_path, 1, 2)
    record = tmp_path / "backup-000002" / copies.PROGRESS
    fields = json.loads(record.read_text()) | {"format": 3}
    del fields["checksum"]
    record.write_bytes(copies._sealed(fields))
    with pytest.raises(BackupError, match=f"{record} has format 3, of a later"):
        epoch_in(tmp_path)


# Each child ends before one more of its file operations than the last, until one gets through.
KILLED = """
import itertools, os, pathlib, sys
from training.test_backup_folder import BackupFolder, save
def audit(event, arguments):
    changes = event.startswith("os.") or (event == "open" and arguments[1] == "w")
    if changes and event not in ("os.scandir", "os.listdir") and next(count) == fatal:
        os._exit(9)
for fatal in itertools.count():
    path, count = pathlib.Path("runs", str(fatal)), itertools.count()
    if (child := os.fork()) == 0:
        sys.addaudithook(audit)
        for epoch in (1, 2, 3):
            save(path, epoch)
            print(fatal, epoch, flush=True)
        BackupFolder(path).delete()
        os._exit(0)
    if os.waitpid(child, 0)[1] == 0:
        break
"""


@pytest.mark.slow
def test_a_kill_at_any_point_loses_at_most_that_save_and_leaves_no_lasting_debris(sandbox):
    output = sandbox.start(python(KILLED)).expect(0)
    lines = [tuple(map(int, line.split())) for line in output.splitlines()]
    saved, points = dict(lines), lines[-1][0]
    assert points > 30
    for fatal in range(points):
        path, done = sandbox.folder / "runs" / str(fatal), saved.get(fatal, 0)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"\S*latest (is missing|names an earlier copy)\. ")
            assert (epoch_in(path) or 0) in ([3, 0] if done == 3 else [done, done + 1])
        save(path, 4, 5)
        assert len(names_in(path)) == 3
