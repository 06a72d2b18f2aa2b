"""Saving and loading, also into jobs of other shapes."""

import json
import os
import re
import resource
import shutil
import tarfile
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import byteps_like as bps
from benchmarks import testnet
from byteps_like import tables
from byteps_like._core.tables import save_format
from support.jobs import require, running_job
from support.processes import python
from support.training import said
from tables.dictionary import bucket_of, new_table

TRAINING = """
import hashlib, sys, numpy as np, byteps_like as bps
from byteps_like.tables import Adam, Table
bps.init()
table = Table("words", 5, Adam(0.1), min_count=2, steps_to_live=9, max_bytes=700_000)
first, end = map(int, sys.argv[1:])
if first: table.load("save")
for step in range(first, end):
    random = np.random.default_rng([step, bps.rank()])
    ids = random.zipf(1.1, 4000)
    table.push(ids, random.normal(size=(4000, 5)) + table.pull(ids))
if bps.rank() == 0:  # the others have gone by now, but for their rows
    ids, rows = table.to_arrays()
    print("result", len(ids), hashlib.sha1(ids.tobytes() + rows.tobytes()).hexdigest())
    table.save("save")
"""


def result_of(sandbox, options, first, end, **env):
    output = sandbox.launch(*options, *python(TRAINING), first, end, env=env).expect(0)
    sandbox.assert_nothing_left()
    return re.search(r"result (\d+ \w+)", output)[1]


def test_the_bits_are_the_same_with_any_servers_and_after_a_load_at_another_size(sandbox):
    whole = result_of(sandbox, ["-np", 2], 0, 16)
    assert int(whole.split()[0]) > 500
    assert result_of(sandbox, ["-np", 2, "--servers", 1, "--transport", "ucx"], 0, 16) == whole
    half = result_of(sandbox, ["-np", 2, "--servers", 3], 0, 7, BYTEPS_SERVER_ENGINE_THREAD=2)
    assert result_of(sandbox, ["-np", 3, "--servers", 1], 7, 7) == half
    assert half in sandbox.start([*python(TRAINING), "7", "7"]).expect(0)
    assert result_of(sandbox, ["-np", 2], 7, 16) == whole


def trained(folder, **options):
    table = new_table(2, tables.Adagrad(1), **options)
    table.push(np.arange(3000), np.ones((3000, 2)))
    table.save(folder)
    bps.barrier()
    return table


def test_numpy_alone_reads_a_save(pair, tmp_path):
    ids, values = pair.run(lambda: trained(tmp_path).to_arrays())[0]
    manifest = json.loads((tmp_path / "table.json").read_text())
    assert (manifest["format"], manifest["definition"]["dim"], manifest["base"]) == (2, 2, None)
    parts = [np.load(path) for path in sorted((tmp_path / manifest["id"]).iterdir())]
    buckets = {name: part[name] for part in parts for name in part if name.startswith("rows_")}
    for part in parts:
        part.close()
    assert all(bucket_of(int(rows["id"][0])) == int(name[5:]) for name, rows in buckets.items())
    rows = np.concatenate(list(buckets.values()))
    rows = rows[rows["id"].argsort()]
    np.testing.assert_equal([rows["id"], rows["values"], rows["slots"]], [ids, values, 1])


def test_a_save_of_changes_has_only_those_and_needs_its_base(pair, tmp_path):
    def body():
        table = trained(tmp_path / "a" / "base")
        table.push([5, 10**12], np.ones((2, 2)))
        table.save(tmp_path / "a" / "later", since=tmp_path / "a" / "base")
        with pytest.raises(bps.UsageError, match="cannot replace it; give another folder"):
            table.save(tmp_path / "a" / "base", since=tmp_path / "a" / "later")
        bps.barrier()
        if bps.rank() == 0:
            (tmp_path / "a").rename(tmp_path / "moved")
        bps.barrier()
        (other := new_table(2, tables.Adagrad(1))).load(tmp_path / "moved" / "later")
        np.testing.assert_equal(other.to_arrays(), table.to_arrays())
        with said() as texts:
            table.save(tmp_path / "whole", since=trained(tmp_path / "other") and tmp_path / "other")
        assert [each for each in texts if "has not grown from" in each]
        table.save(tmp_path / "moved" / "base")
        bps.barrier()
        with pytest.raises(bps.UsageError, match="is gone or has been replaced"):
            other.load(tmp_path / "moved" / "later")

    pair.run(body)
    ids = []
    for path in (tmp_path / "moved" / "later").glob("*/*.npz"):
        with np.load(path) as part:
            ids += [id for name in part if name.startswith("rows_") for id in part[name]["id"]]
    assert sorted(ids) == [5, 10**12]
    assert len(list((tmp_path / "moved" / "base").iterdir())) == 2  # the old parts are gone


def test_all_ranks_save_the_changes_since_one_ranks_save_until_the_table_goes_back(pair, tmp_path):
    def body():
        table, ones, state = trained(tmp_path / "first"), np.ones((1, 2)), bps.elastic.ObjectState()
        for number, go_back in enumerate([state.restore, lambda: table.load(tmp_path / "first")]):
            base, later = tmp_path / f"base {number}", tmp_path / f"later {number}"
            table.push([1], ones)
            if bps.rank() == 0:
                table.save(base)
            table.push([2], ones)
            with said() as texts:
                table.save(later, since=base)
            assert not texts
            assert [each.name.count("-since-") for each in later.glob("*/") if each.is_dir()] == [1]
            go_back()
            with said() as texts:
                table.save(tmp_path / "whole", since=base)
            assert [each for each in texts if "has not grown from" in each]

    pair.run(body)


def test_asynchronous_saves_of_all_ranks_do_not_pile_up(tmp_path):
    def body():
        table, folder = new_table(2), tmp_path / "save"
        for number in range(8):
            table.push([number], [[1, 1]])
            bps.barrier()
            table.save(folder)
            bps.barrier()
            assert sum(map(Path.is_dir, folder.iterdir())) <= bps.size()
            if number % 3 == 2:
                table.load(folder)
            assert len(table) == number + 1
            bps.barrier()

    with running_job("servers", tmp_path, {"BYTEPS_ENABLE_ASYNC": 1}) as job:
        job.run(body)


def _flip(path, place):
    data = bytearray(path.read_bytes())
    data[place(data)] ^= 4
    path.write_bytes(data)


DAMAGES = {
    "missing": Path.unlink,
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-30]),
    "a value": lambda path: _flip(path, lambda data: data.index(b"PK\3\4", 10) - 5),
    "a name": lambda path: _flip(path, lambda data: data.rindex(b"rows_0") + 1),
    "another part": lambda path: shutil.copy(path.with_name("part-00.npz"), path),
}


def test_a_damaged_save_is_named_on_every_rank_and_changes_nothing(pair, tmp_path):
    def body():
        table = trained(tmp_path / "whole")
        table.push([1], [[1, 1]])
        before = table.pull(np.arange(3000))
        for name, damage in DAMAGES.items():
            if bps.rank() == 0:
                folder = shutil.copytree(tmp_path / "whole", tmp_path / name)
                damage(next(folder.glob("*/part-33.npz")))
            bps.barrier()
            with pytest.raises(bps.UsageError, match=r"part-33.npz' is damaged or missing"):
                table.load(tmp_path / name)
        with pytest.raises(FileNotFoundError, match="holds no saved table"):
            table.load(tmp_path)
        with pytest.raises(bps.UsageError, match="has the optimizer Adagrad, but table"):
            new_table(2).load(tmp_path / "whole")
        with pytest.raises(bps.UsageError, match="a folder that is mounted"):
            table.save("s3://bucket/items")
        with pytest.raises(bps.UsageError, match="a folder of its own"):
            new_table(2).save(tmp_path / "whole")
        np.testing.assert_array_equal(table.pull(np.arange(3000)), before)

    pair.run(body)


def test_a_manifest_with_the_wrong_buckets_is_refused(pair, tmp_path):
    pair.run(lambda: bool(trained(tmp_path)))
    manifest = json.loads((tmp_path / "table.json").read_text())
    parts = manifest.pop("parts")
    for wrong in {}, {"parts": parts[::-1]}, {"parts": parts[1:]}:
        (tmp_path / "table.json").write_text(json.dumps(manifest | wrong))

        def body():
            with pytest.raises(bps.UsageError, match=r"is damaged .*(other buckets|bucket once)"):
                new_table(2, tables.Adagrad(1)).load(tmp_path)

        pair.run(body)


def servers():
    siblings = psutil.Process(os.getppid()).children()
    found = [each for each in siblings if "byteps_like.server" in each.cmdline()]
    assert len(found) == 2
    return found


def test_a_save_that_fails_leaves_the_last_one(pair, tmp_path):
    def body():
        table = trained(tmp_path)
        saved = table.pull(np.arange(3000))
        table.push(np.arange(200_000), np.ones((200_000, 2)))
        table.to_arrays()  # the pool has grown, which the limit would also stop
        bps.barrier()
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        writers = [psutil.Process(), servers()[bps.rank()]]
        for each in writers:
            each.rlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        try:
            bps.barrier()
            with pytest.raises(OSError, match="too large"):
                table.save(tmp_path)
            bps.barrier()
        finally:
            for each in writers:
                each.rlimit(resource.RLIMIT_FSIZE, limits)
        table.load(tmp_path)
        assert len(table) == 3000
        np.testing.assert_array_equal(table.pull(np.arange(3000)), saved)

    pair.run(body)


def test_each_server_writes_its_own_buckets_once(pair, tmp_path):
    folder = tmp_path / os.fsdecode(b"not \xff text")

    def body():
        table = new_table(8)
        table.push(np.arange(100_000), np.ones((100_000, 8)))
        writers = [psutil.Process(), *servers()]
        before = [each.io_counters().write_chars for each in writers]
        bps.barrier()
        table.save(folder)
        bps.barrier()
        return np.array([each.io_counters().write_chars for each in writers]) - before

    for own, *of_servers in pair.run(body):
        size = sum(path.stat().st_size for path in folder.glob("*/*"))
        assert own < size / 20
        assert all(0.45 * size < each < 0.6 * size for each in of_servers)


def test_a_worker_writes_the_buckets_of_servers_with_another_file_system(sandbox):
    require(testnet.obstacle() is None, testnet.obstacle())
    (sandbox.folder / "save").mkdir()
    hiding = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none save && "$@"', "sh"]
    program = TRAINING + "table.push([1], np.ones((1, 5))); table.load('save')\n"
    program += "np.testing.assert_equal(table.to_arrays(), (ids, rows))"
    output = sandbox.launch("-np", 1, "--servers", 2, *hiding, *python(program), 0, 4).expect(0)
    assert "cannot write" not in output
    assert not list((sandbox.folder / "save").iterdir())


@pytest.mark.slow
def test_a_shard_whose_disk_hangs_is_named_and_cannot_change_the_save_later(tmp_path):
    def body():
        table, resumed, write = new_table(2), threading.Event(), save_format.write_part
        table.push(np.arange(3000), np.ones((3000, 2)))
        if bps.rank() == 1:
            save_format.write_part = lambda *given: resumed.wait(60) and write(*given)
        bps.barrier()
        if bps.rank() == 0:
            table.save(tmp_path / "save")
        bps.barrier()  # the save gives up on the shard before this would on rank 0
        files = {path: path.stat().st_ino for path in tmp_path.glob("save/*/*")}
        resumed.set()
        table.save(tmp_path / "after it")
        assert files == {path: path.stat().st_ino for path in tmp_path.glob("save/*/*")}
        (other := new_table(2)).load(tmp_path / "save")
        np.testing.assert_equal(other.to_arrays(), table.to_arrays())

    with running_job("host", tmp_path, {"BYTEPS_TIMEOUT": 20}) as job:
        job.run(body)
        assert re.search(r"rank 1 \(.*\) has written no part of the save", job.sandbox.logs())


def test_saves_in_format_1_load_and_can_be_built_on(pair, tmp_path):
    with tarfile.open(Path(__file__).with_name("saves-in-format-1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")

    def body():
        table, other = (new_table(1, tables.SGD(1), "zeros", min_count=2) for _ in range(2))
        table.load(tmp_path / "changes")
        table.push([0, 19], [[-7], [-7]])  # the save has counted one push of the second
        table.save(tmp_path / "later", since=tmp_path / "changes")
        other.load(tmp_path / "later")
        return other.to_arrays()

    ids, values = pair.run(body)[0]
    assert ids.tolist() == [*range(15), 19]
    assert values[:, 0].tolist() == [7, 1, 2, 3, 4, 6, 7, 8, 9, 10, 1, 1, 1, 1, 1, 7]
    assert json.loads((tmp_path / "later" / "table.json").read_text())["base"]


def test_only_rank_0_need_see_the_folder(pair, tmp_path):
    def body():
        table = trained(tmp_path / f"host of rank {bps.rank()}")
        other = new_table(2, tables.Adagrad(1))
        other.load(tmp_path / ("nowhere" if bps.rank() else "host of rank 0"))
        np.testing.assert_array_equal(other.pull(np.arange(3000)), table.pull(np.arange(3000)))

    pair.run(body)
