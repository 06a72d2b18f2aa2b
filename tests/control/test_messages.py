"""What the decoder of control messages refuses, and what must pass."""

import msgpack
import pytest

from byteps_like._control.messages import Register, decode, encode

REPORT = {"host": 0, "ucx_address": b"", "link_speed": 1.0, "init_digest": ""}
PROGRESS = {"time": 0.0, "total_bytes": 0, "lateness": [], "open_rounds": [], "own_waits": []}


@pytest.mark.parametrize(
    ("name", "valid", "change"),
    [
        *[("Report", REPORT, {"host": each}) for each in (-1, 2**63, True, 1.0, "1", None)],
        *[("Report", REPORT, {"link_speed": float(each)}) for each in ("-1", "nan", "inf", 2**63)],
        ("Report", REPORT, {"ucx_address": "AAAA"}),
        ("Report", REPORT, {"init_digest": b""}),
        ("Report", REPORT, {"unknown": 0}),
        ("Progress", PROGRESS, {"lateness": [[0, 0.0]]}),
        ("Progress", PROGRESS, {"open_rounds": [["", "", 0.0, [-1]]]}),
    ],
)
def test_a_wrong_type_or_a_number_out_of_range_is_refused(name, valid, change):
    assert type(decode(msgpack.packb([name, valid]))).__name__ == name
    with pytest.raises(ValueError, match=name):
        decode(msgpack.packb([name, valid | change]))


def test_texts_that_are_not_utf8_pass():
    received = decode(encode(Register("1", "h\udce9", 1, "", {"A": "\udcff"}, "p", 1, 1)))
    assert (received.host, received.settings) == ("h?", {"A": "?"})
