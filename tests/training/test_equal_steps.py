"""`even_out`, and `shard_data` for files, in the NumPy API."""

import itertools
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import byteps_like as bps
from byteps_like._core import positions
from support.jobs import on_every_rank, running_job


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with running_job("host", tmp_path_factory.mktemp("job")) as job:
        yield job


def own_ids(lengths):
    return range(1000 * bps.rank(), 1000 * bps.rank() + lengths[bps.rank()])


def in_steps(data):
    """Each step exchanges, as training would."""
    taken = []
    for element in data:
        bps.barrier()
        taken.append(element)
    return taken


def warnings_of(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return [text for own in bps.allgather_object([str(w.message) for w in caught]) for text in own]


def _evened(lengths, remainder, kind):
    ids = own_ids(lengths)
    source = {"list": list(ids), "function": lambda: iter(ids), "generator": iter(ids)}[kind]
    with warnings.catch_warnings(action="ignore"):
        return in_steps(bps.even_out(source, remainder))


@pytest.mark.parametrize("kind", ["list", "function", "generator"])
def test_all_ranks_make_as_many_steps(job, kind):
    for lengths in [(7, 7, 7), (5, 10, 15), (1, 2, 31), (0, 6, 0), (0, 0, 0), (10, 9, 11)]:
        owned = [list(range(1000 * rank, 1000 * rank + n)) for rank, n in enumerate(lengths)]
        assert job.run(_evened, lengths, "drop", kind) == [own[: min(lengths)] for own in owned]
        for own, taken in zip(owned, job.run(_evened, lengths, "pad", kind), strict=True):
            assert (taken[: len(own)], len(taken)) == (own, max(lengths))
            assert set(taken) <= set(own or itertools.chain(*owned))


@on_every_rank
def test_a_source_is_read_once_and_only_a_little_ahead():
    read = []

    def source():
        for each in own_ids((100, 97, 100)):
            read.append(each)
            yield each

    for step, _ in enumerate(bps.even_out(source)):
        assert len(read) <= step + 11
    assert read == list(own_ids((100, 97, 100)))


@on_every_rank
def test_much_padding_is_not_the_same_few_elements():
    with warnings.catch_warnings(action="ignore"):
        taken = Counter(bps.even_out(own_ids((50, 150, 150))))
    assert max(taken.values()) <= 4


@on_every_rank
def test_epochs_may_differ_in_length_and_may_be_left_early():
    lengths = iter([(20, 21, 20), (40, 40, 41), (33, 33, 33), (3, 3, 3)])
    data = bps.even_out(lambda: own_ids(next(lengths)))
    assert [len(in_steps(each)) for each in (data, data, itertools.islice(data, 7), data)] == [
        *(21, 41, 7, 3)
    ]


@on_every_rank
def test_a_generator_goes_on_where_it_was_left_and_says_when_it_is_used_up():
    data = bps.even_out(iter(range(30)))
    assert [*itertools.islice(data, 8), *data] == list(range(30))
    assert ["used up" in text for text in warnings_of(lambda: list(data))] == [True] * 3


@on_every_rank
def test_a_generator_that_fills_one_buffer_again_and_again():
    def source():
        buffer = np.zeros(2)
        for value in range(20 - (bps.rank() == 1)):
            buffer[:] = value
            yield {"x": buffer}

    taken = []
    for batch in bps.even_out(source):
        taken.append(batch["x"][0])
        batch["x"] *= -1
    assert taken[:19] == list(range(19))
    assert taken[19] > 0


@on_every_rank
def test_one_warning_gives_the_figure_if_it_is_over_a_tenth():
    def epochs(source, remainder):
        data = bps.even_out(source, remainder)
        return warnings_of(lambda: [list(data), list(data)])

    assert epochs(own_ids((30, 29, 25)), "pad") == epochs(own_ids((30, 29, 27)), "drop") == []
    (padded,), (dropped,) = epochs(own_ids((30, 20, 10)), "pad"), epochs(own_ids((9, 2, 9)), "drop")
    assert "repeats 50% of an epoch: 30 of the 60" in padded
    assert "drops 70% of an epoch: 14 of the 20" in dropped
    (endless,) = epochs(lambda: itertools.count() if bps.rank() else range(4), "drop")
    assert "drops at least" in endless


@on_every_rank
def test_a_source_that_fails_on_one_rank_fails_on_all_in_one_step():
    def source():
        yield from range(17)
        if bps.rank() == 1:
            raise OSError("bad sector")
        yield from range(17)

    steps = []
    with pytest.raises(OSError if bps.rank() == 1 else bps.JobError, match="bad sector"):
        steps.extend(bps.even_out(source))
    assert len(steps) == 15
    with pytest.raises(TypeError, match="an iterable"):
        bps.even_out(5)
    with pytest.raises(ValueError, match="'pad' or 'drop'"):
        bps.even_out([], "keep")


def write(folder, counts):
    """Files of lines, which are numbers that all differ."""
    starts = np.cumsum([0, *counts])
    paths = [folder / f"part-{number}.txt" for number in range(len(counts))]
    for path, start, end in zip(paths, starts, starts[1:], strict=False):
        path.write_text("".join(f"{each:06}\n" for each in range(start, end)))
    return paths


def lines(path):
    return [int(line) for line in Path(path).read_text().split() if line.isdigit()]


def flat(batches):
    return [int(each) for batch in batches for each in batch]


def _epochs_of(paths, remainder):
    opened = []

    def read(path):
        opened.append(path)
        return lines(path)

    # Hosts list a folder in different orders.
    own_order = paths[bps.rank() :] + paths[: bps.rank()]
    data = bps.shard_data(own_order, 3, remainder, batch_size=4, read=read)
    if bps.rank() == 0:
        next(iter(data))
    epochs = []
    with warnings.catch_warnings(action="ignore"):
        for _ in range(3):
            opened.clear()
            epochs.append((in_steps(data), set(opened)))
        data.set_epoch(1)
        assert flat(data) == flat(epochs[1][0])
    return epochs


@pytest.mark.parametrize(
    "counts", [(200, 20, 60, 8, 32), (9,) * 30, (0, 40, 0, 41, 39), (90,), (80, 40), (1,)], ids=str
)
def test_every_record_of_uneven_files_is_taken(job, tmp_path, counts):
    paths = write(tmp_path, counts)
    for remainder in ("pad", "drop"):
        by_rank = job.run(_epochs_of, paths, remainder)
        for shares in zip(*by_rank, strict=True):
            assert len({len(batches) for batches, _ in shares}) == 1
            taken = Counter(each for batches, _ in shares for each in flat(batches))
            if remainder == "pad":
                assert sorted(taken) == list(range(sum(counts)))
            elif sum(counts) > 1:
                assert set(taken.values()) == {1}
            if np.count_nonzero(counts) >= 3:
                assert sum(len(opened) for _, opened in shares) == np.count_nonzero(counts)
        if sum(counts) > 1:
            assert len({tuple(flat(batches)) for batches, _ in by_rank[0]}) == 3


def _with_drop(paths):
    return flat(in_steps(bps.shard_data(paths, 0, "drop", batch_size=5, read=lines)))


def test_files_of_only_a_header_leave_no_rank_without_records(job, tmp_path):
    paths = write(tmp_path, (300, 0, 0))
    for path in paths[1:]:
        path.write_text("id\n")
    assert sorted(itertools.chain(*job.run(_with_drop, paths))) == list(range(300))


def _resumed(paths):
    def make():
        return bps.shard_data(paths, 7, batch_size=3, read=lines)

    whole, data = flat(make()), make()
    done = flat(itertools.islice(data, 13))
    positions.go_to(positions.current())  # as an elastic state does
    assert done + flat(make()) == whole


def test_files_go_on_at_the_next_step(job, tmp_path):
    job.run(_resumed, write(tmp_path, (10, 11, 12) * 12))


def _refusals(paths, folder):
    for files, text in [
        (f"{folder}/*.csv", "no file matches"),
        (folder, "is a folder; give a pattern"),
        ([*paths, folder / "absent"], "absent.*Every rank must see"),
        ([], "the list is empty"),
    ]:
        with pytest.raises(ValueError, match=text):
            bps.shard_data(files, read=lines)
    assert len(flat(bps.shard_data(f"{folder}/part-*", read=lines))) == 40
    for files, seed in ((paths[: 3 + (bps.rank() == 0)], 0), (paths, bps.rank())):
        with pytest.raises(bps.MismatchError, match=r"seed=0.*files whose names and sizes"):
            list(bps.shard_data(files, seed, read=lines))

    def shuffling(path):
        return np.random.default_rng(bps.rank()).permutation(lines(path))

    with pytest.raises(ValueError, match="order differs"):
        list(bps.shard_data(paths[:1], read=shuffling))


def test_wrong_files_are_explained(job, tmp_path):
    job.run(_refusals, write(tmp_path, (20,) * 6), tmp_path)


@on_every_rank
def test_arrays_that_differ_between_ranks_are_refused_or_warned_of():
    own, ids = np.random.default_rng(bps.rank()), np.arange(2000)
    swapped = ids.copy()
    swapped[[0, bps.rank()]] = swapped[[bps.rank(), 0]]
    for data, seed, text in [
        (own.permutation(ids), 0, "order differs"),
        ((swapped, ids % 2), 0, "order differs"),
        (own.permutation(ids)[:1800], 0, "order differs"),  # a split without a seed
        (ids[bps.rank() :], 0, "number of samples is 2000 on rank 0, but 1999 on rank 1"),
        (ids, bps.rank(), "seed is 0 on rank 0, but 1 on rank 1"),
    ]:
        with pytest.raises(ValueError, match=text):
            list(bps.shard_data(data, seed))
    noise = own.normal(size=(2000, 2))
    assert warnings_of(lambda: list(bps.shard_data({"x": noise, "y": ids % 10}))) == []
    assert "cannot tell" in warnings_of(lambda: list(bps.shard_data(noise)))[0]


def _lines(path):
    return map(int, Path(path).read_text().split())


def _all_records(pattern):
    with warnings.catch_warnings(action="ignore"):
        own = [int(each) for batch in bps.shard_data(pattern, read=_lines) for each in batch]
    return sorted(set().union(*bps.allgather_object(own)))


@pytest.mark.parametrize("pattern", ["**/*.txt", "**"])
def test_two_stars_reach_every_depth_and_no_hidden_file(job, tmp_path, pattern):
    (tmp_path / "u/v").mkdir(parents=True)
    for number, name in enumerate(["a.txt", "u/a.txt", "u/v/a.txt", "._a.txt"]):
        (tmp_path / name).write_text(str(number))
    assert job.run(_all_records, f"{tmp_path}/{pattern}") == [[0, 1, 2]] * 3


def _error_of(pattern):
    with pytest.raises((ValueError, bps.JobError)) as caught:
        list(bps.shard_data(pattern, read=_lines, batch_size=2))
    bps.barrier()
    return str(caught.value)


def test_a_failure_before_the_first_batch_reaches_every_rank(job, tmp_path):
    for number, first in enumerate(["1000", "oops", "3000"]):
        (tmp_path / str(number)).write_text(first + " 1" * 60)
    assert all("'oops'" in each for each in job.run(_error_of, f"{tmp_path}/*"))


def _warnings_when_dropping(path):
    return warnings_of(lambda: list(bps.shard_data(path, remainder="drop", read=_lines)))


def test_a_repeat_in_spite_of_drop_is_warned_of(job, tmp_path):
    (tmp_path / "one").write_text("7")
    said = job.run(_warnings_when_dropping, tmp_path / "one")[0]
    assert sum("in spite of remainder='drop'" in each for each in said) == 2
