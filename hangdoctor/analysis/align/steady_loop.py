"""The one thread that has issued all of a rank's recent operations. The others will not issue the next one."""

from collections.abc import Collection

from hangdoctor.analysis.align.group import SharedGroup
from hangdoctor.analysis.align.rank import Rank
from hangdoctor.model.code import Stack

_STEADY_OPERATIONS = 1000


def _has_long_history(rank: Rank) -> bool:
    process = rank.process
    return sum(view.issued for view in process.groups) + sum(link.count for link in process.links) >= _STEADY_OPERATIONS


def loop_thread(rank: Rank, groups: Collection[SharedGroup | None]) -> Stack | None:
    """None unless it has used each of these groups, by as many of the last 1,000 operations as are on record."""
    recent, stacks = rank.process.operations[-_STEADY_OPERATIONS:], {s.thread: s for s in rank.process.stacks}
    used = {rank.groups.get(op.group) for op in recent if op.state != "blocked"}
    if not recent or not _has_long_history(rank) or not used.issuperset(groups):
        return None
    # Autograd's threads have neither a name nor a stack while they rest, and only act for the thread that calls them.
    issuers = {op.thread for op in recent if op.thread in stacks or op.thread_name}
    loop = stacks.get(min(issuers)) if len(issuers) == 1 else None
    # A thread that was started since may be about to take the work over.
    lasted_s = (rank.now_ns - recent[0].entered_ns) / 1e9
    has_new_thread = any(s.age_s < lasted_s and not s.only_ticks for s in stacks.values() if s is not loop)
    return None if has_new_thread else loop
