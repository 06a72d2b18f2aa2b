"""Which hosts are seated when some paths are bad, without a socket."""

import itertools

import pytest

from byteps_like.server.reach import Worth, best_group
from byteps_like.server.survey import BadPath


def group(faults, workers="", without_state="", required="", unplugged=""):
    """The hosts are a to e. Each has a worker, and one more for each mention in `workers`."""
    worths = {
        (name, ()): Worth(
            1 + workers.count(name), 1, int(name not in without_state), name in unplugged
        )
        for name in "abcde"
    }
    bad = [BadPath("", (one, ()), (other, ()), "") for one, other in faults]
    found = best_group(worths, bad, [(name, ()) for name in required])
    return "".join(sorted(name for name, _ in found))


PARTITION = list(itertools.product("abc", "de"))


@pytest.mark.parametrize(
    ("faults", "more", "expected"),
    [
        ([], {}, "abcde"),
        (["ab", "ac", "ad", "ae"], {}, "bcde"),
        (["ba", "ca"], {}, "bcde"),
        (["ab"], {"workers": "b"}, "bcde"),
        (["ab"], {"workers": "a"}, "acde"),
        (["ab", "ac", "ad", "ae"], {"workers": "aaa"}, "bcde"),
        (["ab", "ac", "ad", "ae"], {"workers": "aaaa"}, "a"),
        (["ab", "ac", "ad", "ae"], {"workers": "aaaa", "unplugged": "a"}, "bcde"),
        (["ab", "ac", "ad", "ae"], {"without_state": "bcde", "unplugged": "a"}, "a"),
        (PARTITION, {}, "abc"),
        (PARTITION, {"workers": "dd"}, "de"),
        (PARTITION, {"without_state": "abc"}, "de"),
        (PARTITION, {"required": "d"}, "de"),
        (["ad", "de"], {"required": "abc"}, "abce"),
    ],
)
def test_the_largest_group_that_has_the_state_is_seated(faults, more, expected):
    assert group(faults, **more) == expected
