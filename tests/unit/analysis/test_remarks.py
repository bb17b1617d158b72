"""What is said of a job in which no fault is found."""

import pytest
from msgspec.structs import replace
from support.expected_facts import Like, like, who
from support.small_jobs import NOW_NS, OWN_LINE, SECOND, STDLIB, at, job, last_rank_absent, rank

from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.model.code import Frame, Stack
from hangdoctor.model.progress import Progress, ServerMetrics
from hangdoctor.model.snapshot import Process, Snapshot, Thresholds

ON_A_QUEUE = [Stack(1, (Frame(f"{STDLIB}/queue.py", 1, "get"), at(OWN_LINE)), is_main=True)]


def behind_rank_2(waits_in, **fields):
    snapshot, absent = last_rank_absent(waits_in)
    snapshot.processes[2] = replace(absent, **fields)
    return snapshot


def metrics(stalled_s, silent_s=0):
    answered_ns = NOW_NS - silent_s * SECOND
    progress = Progress(9, answered_ns, NOW_NS - stalled_s * SECOND, pending=3)
    return ServerMetrics("vLLM", NOW_NS, answered_ns, progress, [])


def dump(number, **fields):
    return replace(rank(number, **fields), from_dump=True, stacks=[], heartbeat_ns=0)


def first_step():
    waiting = [rank(number, [], "all_reduce") for number in range(2)]
    return job(*waiting, replace(rank(2, []), busy_ns=NOW_NS))


def waiting_for(seconds):
    """Every rank finished a call just before the wait began."""
    snapshot, _ = last_rank_absent(watched_s=2, thresholds=Thresholds(2, True))
    for op in (op for process in snapshot.ranks for op in process.operations[3:]):
        op.entered_ns = NOW_NS - int(seconds * 1e9)
        op.finished_ns = op.entered_ns * (op.state == "finished")
    return snapshot


CASES = {
    "stopped while watched": (waiting_for(1.9), "unknown", like("within_threshold", ranks=[2], threshold_s=2)),
    "idle server": (behind_rank_2("broadcast", stacks=ON_A_QUEUE), "idle", like("waits_for_work", ranks=[2])),
    "first step": (first_step(), "healthy", like("warming_up", ranks=[2])),
    "no stack": (behind_rank_2("broadcast", stacks=[]), "unknown", like("idle_or_stuck", ranks=[2])),
    "patient": (
        last_rank_absent(watched_s=2, thresholds=Thresholds(900, True))[0],
        "unknown",
        like("within_threshold", ranks=[2], threshold_s=900),
    ),
    "nothing moved": (
        job(rank(0), rank(1), watched_s=2),
        "unknown",
        like("nothing_finished", ranks=[0, 1], observed_s=2),
    ),
    "paused": (
        job(*(replace(rank(n), stopped_by="a signal") for n in range(2)), watched_s=2),
        "unknown",
        like("processes_stopped", who=who(0, 1)),
    ),
    "silent metrics": (
        Snapshot([], served=metrics(5, silent_s=4)),
        "unknown",
        like("metrics_not_answering", seconds=4),
    ),
    "short stall": (
        Snapshot([], served=metrics(5), watched_s=2),
        "unknown",
        like("no_progress_yet", seconds=5, threshold_s=15),
    ),
    "finished dumps": (
        job(dump(0), dump(1), size=3, post_mortem=True),
        "unknown",
        like("dumps_show_no_fault", has_unfinished=False, has_gloo=True, ranks_without_dump=[2]),
    ),
    "empty dumps": (
        job(replace(dump(0, calls=[]), history_unread=True), post_mortem=True),
        "unknown",
        like("dumps_empty"),
    ),
    "stale gauge": (
        job(replace(rank(0), stacks=[replace(ON_A_QUEUE[0], idle=True)]), served=metrics(60)),
        "idle",
        like("gauge_stale", reporter={"who": None, "engine": "vLLM"}),
    ),
    "unnumbered rank": (
        Snapshot([*job(rank(0), rank(1)).processes, Process(7, NOW_NS, role="rank")]),
        "healthy",
        like("rank_unknown", processes=[Like(pid=7)]),
    ),
    "no ranks": (Snapshot([Process(7, NOW_NS)]), "unknown", like("no_ranks")),
    "two jobs": (
        job(rank(0), rank(1), *(replace(rank(n), pid=200 + n) for n in range(2)), size=2),
        "unknown",
        like("jobs_mixed"),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_state_and_its_reason(case):
    snapshot, state, expected = CASES[case]
    diagnosis = diagnose(snapshot)
    assert (diagnosis.state, diagnosis.findings, diagnosis.facts) == (state, [], [expected])
    assert diagnosis.remarks


def test_wait_that_began_at_the_end_of_the_watch_is_healthy():
    assert diagnose(waiting_for(0.5)).state == "healthy"
