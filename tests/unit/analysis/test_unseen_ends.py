"""A mismatch in a call whose end nothing shows is a hang only if the ranks then fall silent."""

import pytest
from support.small_jobs import NOW_NS, SECOND, job, rank

from hangdoctor.analysis.diagnose import diagnose


@pytest.mark.parametrize(
    ("source", "awaited", "gap_s", "silent_s", "state", "has_completed"),
    [
        ("nccl", True, 0.01, 2, "failed", False),
        ("nccl", True, 0.01, 20, "hung", False),
        ("nccl", True, 3, 20, "failed", True),
        ("python", False, 0.01, 2, "failed", False),
        ("python", False, 3, 2, "failed", False),
        ("python", True, 0.01, 2, "hung", False),
    ],
)
def test_state_follows_from_what_the_ranks_did_next(source, awaited, gap_s, silent_s, state, has_completed):
    """`gap_s` is the time from the mismatch to the last call, and `silent_s` the time since then."""
    ranks = [rank(n, ["all_reduce", "broadcast" if n == 1 else "all_reduce", "all_reduce"]) for n in range(3)]
    last_ns = NOW_NS - silent_s * SECOND
    for process in ranks:
        for call, at_ns in zip(process.operations[1:], (last_ns - int(gap_s * SECOND), last_ns), strict=True):
            call.source, call.state, call.awaited = source, "unknown", awaited
            call.entered_ns, call.finished_ns = at_ns, 0
    diagnosis = diagnose(job(*ranks, on_device=True))
    (finding,) = diagnosis.findings
    assert (diagnosis.state, finding.kind, finding.culprits) == (state, "mismatch", [1])
    assert any(fact["code"] == "completed_wrongly" for fact in finding.facts) == has_completed
