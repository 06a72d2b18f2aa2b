"""An elastic job's scheduler among bad hosts and after a restart, without a socket."""

from msgspec.structs import replace

from byteps_like import __version__
from byteps_like._config.environment import read_settings
from byteps_like._control import messages
from byteps_like._control.messages import Done, Register, Resume, Seat, digest_of
from byteps_like.server.elastic import Memberships

JOB = {"DMLC_NUM_SERVER": "0", "DMLC_PS_ROOT_URI": "10.0.0.1", "DMLC_PS_ROOT_PORT": "1"}


def ip(name):
    return f"10.0.0.{ord(name[0])}"


class Cluster:
    """Plays the processes. Each has a name whose first letter is its host's."""

    def __init__(self, workers, least):
        self.variables = JOB | {"DMLC_NUM_WORKER": str(workers), "BYTEPS_MIN_WORKERS": str(least)}
        settings = read_settings(self.variables | {"DMLC_ROLE": "scheduler"})
        self.said, self.bad = [], set()
        self.job = Memberships(settings, self.said.append)

    def register_of(self, name, commit=0):
        own = self.variables | {"DMLC_WORKER_ID": "0"}
        return Register(
            __version__, name[0], 1, "", own, name, 1, 1, commit, [(f"{ip(name)}/24", 0)]
        )

    def send(self, name, message):
        self.job.on_message(name.encode(), message)
        while self.job.outbox:
            address, heard = self.job.outbox.pop(0)
            if answer := self._answer(address.decode(), heard):
                self.job.on_message(address, answer)

    def register(self, *names, commit=0):
        for name in names:
            self.send(name, self.register_of(name, commit))

    def fail(self, *names, commit):
        for name in names:
            self.send(name, Done("lost someone", 0.0))
        self.register(*names, commit=commit)

    def members(self):
        return sorted(each.name for each in self.job.state.members().values())

    def _answer(self, name, message):
        if isinstance(message, messages.Listen):
            return messages.Listening(message.survey, 1)
        if isinstance(message, messages.TryPaths):
            ends = [{ip(name), address} for address, _ in message.places]
            faults = [(at, 0, 0) for at, each in enumerate(ends) if each & set(map(ip, self.bad))]
            return messages.PathsTried(message.survey, faults)
        if isinstance(message, messages.Roster):
            return messages.Report(message.index, b"", 0.0, "")
        return messages.Ready() if isinstance(message, messages.Plan) else None


def test_of_two_hosts_a_third_tells_which_is_bad():
    for bad, good in ("ab", "ba"):
        cluster = Cluster(2, 2)
        cluster.bad = {bad}
        cluster.register("a", "b")
        assert cluster.members() == []
        cluster.register("c")
        assert cluster.members() == [good, "c"]


def test_a_job_that_waits_for_a_working_network_has_not_ended():
    cluster = Cluster(2, 2)
    cluster.register("a", "b")
    assert cluster.job.status(0)["state"] == "running"
    cluster.bad = {"b"}
    cluster.fail("a", "b", commit=1)
    status = cluster.job.status(0)
    assert (status["state"], len(status["left_out"])) == ("starting", 1)
    assert status["missing"].startswith("1 more of the 2 workers")


def test_the_commit_of_a_host_that_was_left_out_is_no_state():
    cluster = Cluster(3, 1)
    cluster.register("a", "b", "c")
    cluster.bad = {"c"}
    cluster.fail("a", "b", "c", commit=10)
    assert cluster.members() == ["a", "b"]
    for name in "ab":
        cluster.job.on_exit(name)
    assert "no worker that has the training's state is left" in cluster.job.failure.reason


def test_a_member_whose_connection_blips_during_a_reset_keeps_its_place():
    cluster = Cluster(3, 1)
    cluster.register("a", "b", "c")
    cluster.fail("a", commit=1)
    cluster.job.on_absences({b"a"})
    cluster.fail("b", "c", commit=1)
    assert cluster.members() == []
    cluster.job.on_absences(set())
    cluster.send("a", messages.Waiting(""))
    assert cluster.members() == ["a", "b", "c"]


def test_a_new_scheduler_does_not_take_a_stale_seat_for_the_job():
    cluster = Cluster(2, 1)
    hung_up = Done("lost a", 0.0, lost=[(0, True)])
    stale = Seat(1, 2, digest_of(b"a") + digest_of(b"d"), False, done=hung_up)
    cluster.send("d", Resume(0, 0, cluster.register_of("d", 10), "waiting", "job", stale))
    assert cluster.said == []
    cluster.bad = {"d"}
    current = replace(stale, generation=5, workers=1, members=digest_of(b"a"), done=None)
    cluster.send("a", Resume(0, 0, cluster.register_of("a", 5000), "running", "job", current))
    assert cluster.said[0] == "the scheduler has taken over the job, in its membership 5"
    assert cluster.members() == ["a"]
