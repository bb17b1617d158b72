"""Waits in a store, on another rank's connection, and for a helper process that has ended."""

from collections.abc import Iterator

from hangdoctor.analysis import describe
from hangdoctor.analysis.align import helpers, outside_waits
from hangdoctor.analysis.align.job import Job
from hangdoctor.analysis.align.rank import Rank
from hangdoctor.analysis.candidate import Candidate
from hangdoctor.analysis.explain.subject import Subject
from hangdoctor.analysis.facts import Error, Fact, Place, ProcessId, Who
from hangdoctor.analysis.graph.wait_graph import WaitGraph
from hangdoctor.analysis.graph.waits import OutsideCall
from hangdoctor.model.layers import user_frame
from hangdoctor.model.stores import StoreEntry

_MAX_RANKS = 16


class WaitsInStore(Fact, frozen=True):
    """The process waits in a key-value store. `last_written` is the last key that it wrote to one."""

    who: Who
    call: str
    keys: tuple[str, ...]
    prefix: str
    last_written: str
    place: Place | None


class KeyWrittenElsewhere(Fact, frozen=True):
    """One rank waits for a key that another has written under another prefix, or to another store."""

    key: str
    waiter: int
    awaited_in: str
    writer: int
    written_in: str


class WaitsOnConnection(Fact, frozen=True):
    """The rank waits for another on a socket or a pipe, or in an HTTP request."""

    rank: int
    peer: int
    connection: str
    address: str


class HandlesRequest(Fact, frozen=True):
    """A thread of the process is in the handler of a request."""

    who: Who
    place: Place


class HelperEnded(Fact, frozen=True):
    """The process waits on a queue, a pipe or a pool, and this child of it has ended."""

    who: Who
    helper: Who
    target: str
    signal: str
    status: int | None
    error: Error | None


def _where(entry: StoreEntry) -> str:
    return "/".join(filter(None, (entry.store, entry.prefix.strip("/"))))


def _in_store(job: Job, rank: Rank, candidate: Candidate) -> Iterator[Fact]:
    stack = rank.working_stack(candidate.group)
    if stack is None or (wait := outside_waits.store_wait(job, rank, stack)) is None:
        return
    keys = tuple(entry.name for entry in wait.entries if entry.name)
    prefix = wait.entries[0].prefix if wait.entries else ""
    written = rank.process.store.written[-1].name if rank.process.store and rank.process.store.written else ""
    yield WaitsInStore(describe.who(rank), wait.call, keys, prefix, written, describe.place(stack.frames))
    for awaited, writer, entry in list(job.written_keys.written_elsewhere(rank.number, wait))[-1:]:
        yield KeyWrittenElsewhere(entry.name, rank.number, _where(awaited), writer, _where(entry))


def explain_waits(graph: WaitGraph, candidate: Candidate) -> Iterator[Fact]:
    job = graph.job
    affected = sorted(graph.affected_by(candidate.scope) & job.ranks.keys()) if candidate.holds_up_job else []
    outside = (n for n in affected if all(isinstance(wait.call, OutsideCall) for wait in graph.waits[n]))
    for rank in [job.ranks[number] for number in outside if not job.ranks[number].has_ended][:_MAX_RANKS]:
        yield from _in_store(job, rank, candidate)
        for wait in graph.waits[rank.number]:
            if isinstance(wait.call, OutsideCall) and not wait.call.name.startswith("store."):
                yield WaitsOnConnection(rank.number, min(wait.needs.missing), wait.call.name, wait.call.target)


def _request_handler(subject: Subject) -> Fact | None:
    for stack in subject.process.stacks:
        frame = user_frame(outside_waits.handler_frames(stack))
        if frame and stack is not subject.stack and not stack.is_moving:
            return HandlesRequest(subject.who, describe.line(frame, subject.job.source_text(frame)))
    return None


def _ended_helper(subject: Subject) -> Fact | None:
    for helper in helpers.ended_helpers(subject.job, subject.process, subject.stack)[:1]:
        error = next((describe.error(error) for error in helper.exceptions if error.fate == "uncaught"), None)
        signal, status = (helper.ending.signal or "", helper.ending.status) if helper.ending else ("", None)
        who = Who(processes=(ProcessId(helper.pid, title="helper process"),))
        return HelperEnded(subject.who, who, helper.target.rpartition(".")[2], signal, status, error)
    return None


EXPLANATIONS = (_request_handler, _ended_helper)
