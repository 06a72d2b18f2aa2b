"""How a rank waits for mpirun to tell it where rank 0 is."""

import threading

import pytest

from byteps_like._config.pmi import PmiError
from byteps_like._control.scheduler_lookup import _broadcast_in_time
from byteps_like.errors import DeadlineError, SettingsError


def test_the_broadcast_gives_its_text_or_its_error_or_a_deadline():
    def broken(_):
        raise PmiError("no socket")

    assert _broadcast_in_time(lambda text: text, "here", 60) == "here"
    with pytest.raises(SettingsError, match=r"cannot ask mpirun where rank 0 is \(no socket\)"):
        _broadcast_in_time(broken, None, 60)
    released = threading.Event()
    with pytest.raises(DeadlineError, match="some of mpirun's ranks have not called init"):
        _broadcast_in_time(lambda _: released.wait(), None, 0.02)
    released.set()
