"""The steps have stopped. Silence alone is no fault, so each rank must be in a wait that belongs to a step."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from hangdoctor.analysis import describe
from hangdoctor.analysis.align import activity, busy_loops, helpers, outside_waits
from hangdoctor.analysis.align.job import Job
from hangdoctor.analysis.align.rank import Rank
from hangdoctor.analysis.candidate import Attribution, Candidate, blame, nobody
from hangdoctor.analysis.detectors.silence.shared import seconds_silent, stall_candidate, unexplained_after_s
from hangdoctor.analysis.detectors.stall import StepMayBeLong
from hangdoctor.analysis.facts import Fact, Who
from hangdoctor.analysis.graph.wait_graph import WaitGraph
from hangdoctor.model.code import Frames, Stack
from hangdoctor.model.layers import is_own_code
from hangdoctor.model.snapshot import LONGEST_DEFAULT_STALL_S, Process

Holdup = Literal["loader", "store", "dead_helper", "other"]
_MARGIN = 3
_POLLING_CALLS = ("store.check", "store.add")


class StepsStopped(Fact, frozen=True):
    """No rank is in a collective, and none gets on. `holdup` is what they all wait for, or else `other`."""

    who: Who
    holdup: Holdup


def _longest_pause_s(job: Job, rank: Rank) -> float:
    """Between two of its operations, as at the end of an epoch. A threshold that the user has set holds as it is."""
    times = [] if job.snapshot.thresholds.chosen_by_user else [op.entered_ns for op in rank.process.operations]
    return max((later - earlier for earlier, later in itertools.pairwise(times)), default=0) / 1e9


def _loops_around(job: Job, frames: Frames) -> Iterator[tuple[str, int, str]]:
    lines = ((frame, job.source(frame)) for frame in frames if is_own_code(frame))
    return ((frame.file, start, test) for frame, line in lines if line for start, test in line.loops)


def _is_inside_a_step(job: Job, rank: Rank, stack: Stack) -> bool:
    """It stands still in the `for` loop from which it issued its last operation. A server loops with `while`."""
    loops = set(_loops_around(job, stack.frames))
    of_last_step = (loop for op in rank.process.operations[-1:] for loop in _loops_around(job, rank.frames(op)))
    return not stack.is_moving and not any(test for _, _, test in loops) and not loops.isdisjoint(of_last_step)


def _fetching(job: Job, rank: Rank) -> list[tuple[Process, Stack]]:
    """The threads that are in its dataset."""
    family = (rank.process, *job.descendants(rank.process))
    stacks = ((process, stack) for process in family for stack in process.stacks if stack.is_main)
    return [pair for pair in stacks if any(frame.file.endswith("/_utils/fetch.py") for frame in pair[1].frames)]


def _loader_waits_for_input(job: Job, rank: Rank) -> bool:
    """Its dataset is a stream, and has nothing to give now."""
    fetching = _fetching(job, rank)
    return bool(fetching) and all(activity.stack_waits_for_input(job, stack) for _, stack in fetching)


def _loader_has_run(job: Job, rank: Rank) -> bool:
    """With no agent, this is the only sign that it may be delivering."""
    return any((thread := process.thread_of(stack)) and thread.has_run for process, stack in _fetching(job, rank))


def _holdup(job: Job, rank: Rank) -> Holdup | None:
    """None if its wait may be how the job waits for work."""
    if (stack := rank.working_stack()) is None:
        return None
    if helpers.waits_for_a_dead_helper(job, rank, stack):
        return "dead_helper"
    if wait := outside_waits.store_wait(job, rank, stack):
        if job.written_keys.is_due_from_outside(rank.number, wait):
            return None
        only_polls = wait.call in _POLLING_CALLS and busy_loops.polls_until_something_changes(job, stack)
        if wait.is_answered and not only_polls:
            return None
        if rank.process.store is None or job.written_keys.is_due_from_a_rank(wait):
            return "store"
        return "other" if activity.has_reached_steady_state(rank) else None
    if activity.waits_for_input(job, rank) or not activity.has_reached_steady_state(rank):
        return None
    if any(frame.file.endswith("/torch/utils/data/dataloader.py") for frame in stack.frames):
        if _loader_waits_for_input(job, rank):
            return None
        return "other" if not rank.process.batch_asked_ns and _loader_has_run(job, rank) else "loader"
    return "other" if _is_inside_a_step(job, rank, stack) else None


def _attribution(holdups: dict[Rank, Holdup | None]) -> Attribution:
    """A loader and a helper are a rank's own. Any other wait may be for a peer."""
    if own := [rank.number for rank, holdup in holdups.items() if holdup in ("loader", "dead_helper")]:
        return blame(own, "likely")
    is_on_record = all(holdup == "store" and rank.process.store for rank, holdup in holdups.items())
    return nobody("likely" if is_on_record else "possible")


def stopped_steps(graph: WaitGraph, world: list[Rank]) -> Candidate | None:
    job, live = graph.job, [rank for rank in world if not rank.has_ended]
    waits = [wait for rank in live for wait in graph.waits[rank.number] if not wait.background]
    free = [rank for rank in live if not graph.is_blocked(rank.number)]
    if not free or not all(wait.is_parked for wait in waits):
        return None
    threshold_s = job.snapshot.thresholds.stall_after_s
    if any(seconds_silent(job, rank) < threshold_s for rank in live):
        return None
    silent_s = min(seconds_silent(job, rank) for rank in live)
    holdups = {rank: _holdup(job, rank) for rank in free}
    kinds = set(holdups.values())
    if "dead_helper" in kinds:  # it needs no other sign, and the other ranks may be idle
        holdups = {rank: holdup for rank, holdup in holdups.items() if holdup == "dead_helper"}
        kinds = {"dead_helper"}
    elif None in kinds or silent_s < min(_MARGIN * _longest_pause_s(job, free[0]), LONGEST_DEFAULT_STALL_S):
        return None
    elif kinds != {"loader"}:  # what they wait for may come from any process of the job
        silent_s = min(seconds_silent(job, member) for member in job.members.values() if not member.has_ended)
        if silent_s < (unexplained_after_s(job) if "other" in kinds else threshold_s):
            return None
    holdup = kinds.pop() if len(kinds) == 1 else None
    cause = StepsStopped(describe.who(*holdups), holdup or "other")
    found = stall_candidate(job, cause, _attribution(holdups), live, silent_s)
    return found if job.coverage.window_s else replace(found, facts=[StepMayBeLong(), *found.facts])
