"""A dead child makes a wait a hang only if nothing else can end that wait."""

import pytest
from msgspec.structs import replace
from support.facts import assert_fact
from support.small_jobs import NOW_NS, OWN_LINE, SECOND, START_NS, STDLIB, at, job, rank

from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.model.code import Frame, SourceLine, Stack
from hangdoctor.model.conditions import Blocker, Holder, Thread
from hangdoctor.model.snapshot import Ending, Process

RANK_PID, LIVE_PID, OTHER_PID = 100, 201, 999
WORKER, FEEDER = "multiprocessing.pool.worker", "__main__.feed"
BEFORE_LAST_STEP_NS, AFTER_LAST_STEP_NS = START_NS + 3 * SECOND, START_NS + 5 * SECOND


def in_stdlib(file, function):
    return Frame(f"{STDLIB}/{file}", 1, function)


POOL = "multiprocessing/pool.py"
ON_QUEUE = (in_stdlib("multiprocessing/connection.py", "_recv"), in_stdlib("multiprocessing/queues.py", "get"))
ON_POOL = (in_stdlib("threading.py", "wait"), in_stdlib(POOL, "next"))


def dead(target, at_ns=AFTER_LAST_STEP_NS, status=1, **fields):
    ending = Ending(at_ns, status)
    return Process(200, NOW_NS, parent_pid=RANK_PID, target=target, started_ns=START_NS, ending=ending, **fields)


def live(target=WORKER, frames=ON_QUEUE, blocker="empty pipe", has_run=False, started_ns=START_NS):
    helper = Process(LIVE_PID, NOW_NS, parent_pid=RANK_PID, target=target, started_ns=started_ns)
    helper.stacks = [Stack(1, frames, is_main=True)] if frames else []
    helper.threads = [Thread(LIVE_PID, "python", "S", has_run=has_run, blocker=Blocker(blocker))] if blocker else []
    return helper


def waiting(frames, *children, writers=(), line="results.get()", thread=()):
    """The only rank made its last step ten minutes ago."""
    snapshot = job(waiter := rank(0), lines={OWN_LINE: SourceLine(line)})
    waiter.stacks[0].frames = (*frames, at(OWN_LINE))
    waiter.stacks += [Stack(2, thread)] if thread else []
    blocker = Blocker("empty pipe", holders=tuple(Holder(pid, "python") for pid in writers))
    waiter.threads = [Thread(RANK_PID, "python", "S", blocker=blocker)]
    snapshot.processes += children
    return snapshot


HUNG = {
    "the only feeder died": waiting(ON_QUEUE, dead(FEEDER)),
    "its items lasted for a step": waiting(ON_QUEUE, dead(FEEDER, BEFORE_LAST_STEP_NS)),
    "it was joined right before the wait": waiting(ON_QUEUE, dead(FEEDER, is_reaped=True)),
    "the other feeder waits for a task": waiting(ON_QUEUE, dead(FEEDER), live(FEEDER), writers=[LIVE_PID]),
    "the pool replaced it": waiting(
        ON_POOL, dead(WORKER, BEFORE_LAST_STEP_NS, is_reaped=True), live(started_ns=AFTER_LAST_STEP_NS)
    ),
    "a worker with no stack waits for a task": waiting(ON_POOL, dead(WORKER), live(frames=(), blocker="futex")),
    "a worker was killed, and its status is lost": waiting(ON_POOL, dead(WORKER, status=None), live()),
    "the timeout is None": waiting(ON_QUEUE, dead(FEEDER), line="results.get(timeout=None)"),
    "the pool's own thread waits": waiting(ON_POOL, dead(WORKER), thread=(in_stdlib(POOL, "_handle_results"),)),
    "another child is no Python program": waiting(ON_QUEUE, dead(FEEDER), live("", (), "sleep")),
}
NOT_HUNG = {
    "the dead child was not of the pool": waiting(ON_POOL, dead(FEEDER), live()),
    "a worker is in a task": waiting(ON_POOL, dead(WORKER), live(frames=(at(70),))),
    "a worker is between two tasks": waiting(ON_POOL, dead(WORKER), live(has_run=True)),
    "a worker with no stack sleeps in a task": waiting(ON_POOL, dead(WORKER), live(frames=(), blocker="sleep")),
    "a worker ended while it was read": waiting(ON_POOL, dead(WORKER), live(frames=(), blocker=None)),
    "a worker has just started": waiting(ON_POOL, dead(WORKER), live(started_ns=NOW_NS - SECOND)),
    "a worker has just finished": waiting(ON_POOL, dead(WORKER), replace(dead(WORKER, NOW_NS, 0), pid=LIVE_PID)),
    "the child has only just died": waiting(ON_QUEUE, dead(FEEDER, NOW_NS - SECOND)),
    "it was joined, and a step followed": waiting(ON_QUEUE, dead(FEEDER, BEFORE_LAST_STEP_NS, is_reaped=True)),
    "it was joined, and another was started": waiting(
        ON_QUEUE, dead(FEEDER, is_reaped=True), live(FEEDER, started_ns=AFTER_LAST_STEP_NS + SECOND)
    ),
    "a child waits for a client": waiting(
        ON_QUEUE, dead(FEEDER), live("__main__.serve", (in_stdlib("socket.py", "accept"), at(70)), "socket")
    ),
    "an earlier pool was ended": waiting(ON_POOL, dead(WORKER, status=None), live(started_ns=NOW_NS - 500 * SECOND)),
    "the wait has a timeout": waiting(ON_QUEUE, dead(FEEDER), line="score = results.get(timeout=900)"),
    "the timeout has no name": waiting(ON_QUEUE, dead(FEEDER), line="if reader.poll(900):"),
    "a thread may feed the queue": waiting(ON_QUEUE, dead(FEEDER), thread=(at(70),)),
    "a thread serves requests": waiting(ON_QUEUE, dead(FEEDER), thread=(in_stdlib("socketserver.py", "serve"),)),
    "a timer is pending": waiting(ON_QUEUE, dead(FEEDER), thread=(in_stdlib("threading.py", "wait"),)),
    "the pool has threads": waiting(ON_POOL, dead(WORKER), thread=(in_stdlib(POOL, "worker"),)),
    "its own child goes on": waiting(ON_QUEUE, dead(FEEDER), replace(live(FEEDER, (at(70),)), parent_pid=200)),
    "a front end can write to the queue": waiting(ON_QUEUE, dead(FEEDER), writers=[OTHER_PID]),
}


@pytest.mark.parametrize("case", HUNG)
def test_wait_that_only_a_dead_child_could_end_is_a_hang(case):
    (finding,) = diagnose(HUNG[case]).findings
    assert (finding.kind, finding.culprits) == ("stall", [0])
    assert_fact(finding, "steps_stopped", holdup="dead_helper")


@pytest.mark.parametrize("case", NOT_HUNG)
def test_wait_that_may_still_end_is_no_hang(case):
    assert diagnose(NOT_HUNG[case]).findings == []


def test_quick_sample_leads_on_to_a_full_look():
    snapshot = waiting(ON_POOL, dead(WORKER), live(frames=(), blocker=None))
    snapshot.processes[0].threads = []
    assert diagnose(snapshot).state == "hung"
