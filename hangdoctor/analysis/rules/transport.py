"""`transport`: every rank entered the operation, they agree on it, and it never finished."""

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple, cast

from hangdoctor.analysis import activity, fabric
from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.drafts import Draft
from hangdoctor.analysis.ends import is_communication_error
from hangdoctor.analysis.graph import WaitGraph
from hangdoctor.analysis.job import Job, Rank
from hangdoctor.analysis.waits import Wait, matching_call
from hangdoctor.model.operations import UNNAMED, SetupCall
from hangdoctor.model.ranges import name_ranks
from hangdoctor.model.snapshot import LONGEST_DEFAULT_STALL_S

NOBODY_IS_BLAMED = "The ranks agree on it, so none is blamed: the fault lies below them."
_SETTINGS = "NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME"


class _Company(NamedTuple):
    """Of the ranks that are inside one operation."""

    held_up_ns: float
    """Since when one of them has waited for a rank, in something else."""
    last_arrival_ns: int
    is_busy: bool


def _arrivals(job: Job, wait: Wait) -> list[Rank]:
    """Also those that have finished: on another node, they may have been seen a moment later."""
    if wait.operation is None or wait.group is None:
        return list(job.ranks.values())
    numbers = wait.needs.inside if wait.operation.counted_apart else wait.group.collectives
    return [job.ranks[number] for number in numbers]


def _company(graph: WaitGraph, wait: Wait) -> _Company:
    inside = [graph.job.ranks[number] for number in wait.needs.inside]
    theirs = (other for rank in inside for other in graph.waits[rank.number] if not other.background)
    return _Company(
        min((other.since_ns for other in theirs if graph.needed_by(other)), default=math.inf),
        max((_arrival_ns(wait, rank) for rank in _arrivals(graph.job, wait)), default=0),
        any(activity.is_busy(graph.job, rank) for rank in inside),
    )


def _is_stuck(graph: WaitGraph, wait: Wait, companies: dict[Hashable, _Company], lacks_a_rank: bool) -> bool:
    job = graph.job
    if graph.needed_by(wait) or wait.needs.unknown or wait.background:
        return False
    if wait.group and wait.group.shows_only_waiting:  # as a healthy job's hosts do most of the time
        return False
    if wait.is_in_replay and lacks_a_rank:
        return False  # a member may stand at another of the graph's operations
    key = wait.meeting, wait.needs, wait.operation and wait.operation.seq
    company = companies.get(key) or companies.setdefault(key, _company(graph, wait))
    if company.held_up_ns < wait.since_ns:
        return False  # a member is held up by something earlier
    if wait.failed:
        end, error = graph.ends.get(wait.rank.number), wait.rank.uncaught
        return bool(end and end.standing == "consequence" and error and is_communication_error(error))
    # The clock starts when the last member arrives.
    last_ns = max(wait.since_ns, company.last_arrival_ns)
    on_host = wait.group is not None and not wait.group.first_view.on_device
    moving_data = on_host and (company.is_busy or activity.is_busy(job, wait.rank))
    patience_s = job.patience_s(wait.rank)
    sets_up_nccl = wait.may_create_communicator or (wait.operation is None and "nccl" in wait.rank.process.versions)
    if sets_up_nccl and not job.snapshot.patience.chosen_by_user:  # that takes long on a healthy cluster too
        patience_s = max(patience_s, LONGEST_DEFAULT_STALL_S)
    is_overdue = job.age_s(wait.rank, last_ns) >= patience_s or graph.nears_timeout(wait)
    return is_overdue and not moving_data


def _arrival_ns(wait: Wait, rank: Rank) -> int:
    operation = wait.operation
    if operation is None or wait.group is None:
        made = matching_call(rank, cast(SetupCall, wait.call))
        return made.entered_ns if made else 0
    if operation.counted_apart:
        halves = (op for op in rank.process.operations if op.counted_apart and op.seq in (operation.seq, None))
        return max((op.entered_ns for op in halves), default=0)
    theirs = wait.group.collectives[rank.number].get(operation.seq or 0)
    return max(theirs.entered_ns, theirs.started_ns) if theirs else 0


def _add_hardware(draft: Draft, job: Job, on_device: bool) -> None:
    """A link has two ends, so it is named and its ranks are not."""
    ranks = [job.ranks[number] for number in sorted(draft.involved)]
    suspects = fabric.link_suspects(job, ranks, on_device)
    draft.advice[:0] = fabric.set_up_advice(job, ranks) if on_device else ()
    draft.explain(suspect.explanation for suspect in suspects)
    if draft.kind == "transport" and (dated := [suspect.name for suspect in suspects if suspect.is_dated]):
        draft.headline += f"; suspect {dated[0]}" if len(dated) == 1 else f"; errors show at {len(dated)} links"


def find(graph: WaitGraph, explained: set[int]) -> Iterator[Draft]:
    if explained or graph.crashed or graph.stopped:
        return
    waits, companies = graph.all_waits(), dict[Hashable, _Company]()
    lacks_a_rank = any(graph.needed_by(wait) for wait in waits if not wait.is_parked)
    stuck = sorted((w for w in waits if _is_stuck(graph, w, companies, lacks_a_rank)), key=lambda wait: wait.since_ns)
    if not stuck:
        return
    first = stuck[0]
    involved = {wait.rank.number for wait in stuck} | first.needs.inside
    headline = f"every rank entered {words.waited_in(first)}, and it {'failed' if first.failed else 'never finished'}"
    if first.group and first.operation and first.needs.inside and not first.operation.counted_apart:
        headline += (
            f" on {name_ranks(first.needs.inside)}" if len(first.needs.inside) < len(first.group.members) else ""
        )
    draft = Draft("transport", "likely", [], involved, first.since_ns, headline, group=first.group)
    draft.divergences = [{wait.rank.number: wait.call for wait in stuck if wait.meeting == first.meeting}]
    draft.evidence = [NOBODY_IS_BLAMED]
    draft.advice = [f"Check the links between the ranks, firewalls, and {_SETTINGS}."]
    if first.operation is None or all(wait.may_create_communicator for wait in stuck):
        draft.kind = "init"
        draft.advice.insert(0, "Check that every rank can reach MASTER_ADDR and MASTER_PORT.")
    elif any(wait.call.name == UNNAMED or (wait.group and wait.group.is_uncounted) for wait in stuck):
        draft.kind, draft.confidence = "undecided", "possible"
        draft.evidence = ["The operation was not recorded, so a mismatch cannot be told from a network fault."]
        draft.advice.insert(0, "Use torch 2.11 or newer, with its Flight Recorder on.")
    elif first.group and first.group.first_view.on_device:
        draft.advice.append("Check `nvidia-smi` and `dmesg` for Xid errors, and rerun with NCCL_DEBUG=INFO.")
    if error := first.rank.uncaught:
        draft.evidence.append(f"Rank {first.rank.number} got {words.error_words(error)}.")
    _add_hardware(draft, graph.job, on_device=bool(first.group and first.group.first_view.on_device))
    yield draft
