"""The tests' own view of processes, which may exit while they are looked at."""

from support.processes import wait_until


def test_a_process_that_was_seen_may_be_inspected_and_signalled_after_its_end(sandbox):
    command = ["sh", "-c", "sleep 1000; true"]
    shell = sandbox.start(command, {"WORD": "kept"})
    wait_until(lambda: [each.name() for each in shell.children()] == ["sleep"])
    (seen,) = [each for each in sandbox.alive() if each.pid == shell.popen.pid]
    (child,) = shell.children()
    child.kill()
    shell.expect(0)
    assert (seen.name(), seen.cmdline(), seen.environ()["WORD"]) == ("sh", command, "kept")
    assert (child.parent_pid, seen.sockets()) == (seen.pid, [])
    seen.terminate()
    assert sandbox.alive() == []


def test_processes_that_come_and_go_are_seen_whole_or_not_at_all(sandbox):
    sandbox.start(["sh", "-c", "while true; do sleep 0.03; done"], {"WORD": "kept"})
    pids = set()

    def has_seen_enough():
        for each in sandbox.alive():
            assert each.environ()["WORD"] == "kept"
            assert each.name() in ("sh", "sleep")
            pids.add(each.pid)
        return len(pids) > 20

    wait_until(has_seen_enough)
