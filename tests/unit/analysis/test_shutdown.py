"""An engine that shuts down ends its workers within moments, often before their next heartbeat."""

import pytest
from support.small_jobs import NOW_NS, SECOND, job, rank

from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.model.snapshot import Ending, Process


@pytest.mark.parametrize(
    ("how", "silent_s", "culprits"),
    [
        ({"signal": "SIGTERM"}, 0.02, []),
        ({"signal": "SIGTERM"}, 1, [[0]]),
        ({"signal": "SIGKILL"}, 0.02, [[0]]),
        ({}, 0.02, []),
        ({}, 0.1, [[0]]),
        ({"out_of_memory": "its cgroup"}, 0.02, [[0]]),
    ],
)
def test_only_a_worker_that_may_have_been_asked_to_stop_just_then_is_excused(how, silent_s, culprits):
    snapshot, stopping_ns = job(rank(0), rank(1)), NOW_NS - SECOND
    first, second = snapshot.processes
    first.heartbeat_ns, first.ending = stopping_ns - int(silent_s * SECOND), Ending(stopping_ns + 10**6, **how)
    second.heartbeat_ns, second.ending = stopping_ns + 1000, Ending(stopping_ns + 2 * 10**6, signal="SIGTERM")
    snapshot.processes.append(Process(7, NOW_NS, role="engine", stopping_ns=stopping_ns))
    assert [finding.culprits for finding in diagnose(snapshot).findings] == culprits
