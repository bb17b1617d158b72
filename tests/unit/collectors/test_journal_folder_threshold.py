"""The threshold of a dead job follows the longest wait that finished."""

import pytest
from msgspec.structs import replace
from support.small_jobs import NOW_NS, SECOND, START_NS, rank

from hangdoctor.collectors.journals.journal_folder import _thresholds
from hangdoctor.model.snapshot import Ending


@pytest.mark.parametrize(
    ("returned_s", "waited_s", "finished_s", "threshold_s"),
    [(0.1, 1, 4, 9), (4, 0, 4, 12), (4, 0, 4.1, 2)],
    ids=["a wait", "a synchronous call", "a call that creates a communicator"],
)
def test_only_waits_for_peers_count(returned_s, waited_s, finished_s, threshold_s):
    process = replace(rank(0, ["all_reduce"]), ending=Ending(NOW_NS))
    (call,), times_s = process.operations, (returned_s, waited_s, finished_s)
    call.entered_ns = START_NS
    call.returned_ns, call.waited_ns, call.finished_ns = (s and START_NS + int(s * SECOND) for s in times_s)
    assert _thresholds([process]).stall_after_s == threshold_s
