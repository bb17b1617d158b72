"""torch's watchdog aborts a rank that waits in a receive, which is also how an idle worker waits."""

import pytest
from support.small_jobs import NOW_NS, SECOND, START_NS, job, rank

from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.model.operations import Operation
from hangdoctor.model.snapshot import Ending


@pytest.mark.parametrize(("timeout_s", "is_blamed"), [(500, False), (5000, True)])
def test_abort_at_the_timeout_of_a_receive_is_part_of_the_hang(timeout_s, is_blamed):
    snapshot = job(receiver := rank(0), rank(1, waits_in="all_reduce"), rank(2))
    receiver.operations.append(Operation("recv", 1, 1, "blocked", START_NS + 9 * SECOND, peer=1, timeout_s=timeout_s))
    receiver.heartbeat_ns = NOW_NS - 60 * SECOND
    receiver.ending, receiver.stacks = Ending(receiver.heartbeat_ns, signal="SIGABRT"), []
    findings = [(each.kind, each.culprits) for each in diagnose(snapshot).findings]
    assert findings and (("exited", [0]) in findings) == is_blamed
