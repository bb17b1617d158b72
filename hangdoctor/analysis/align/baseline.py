"""What a rank usually does: whether it departs from its own earlier steps, or from peers that did the same so far."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import takewhile
from operator import attrgetter

from hangdoctor.analysis.align.exits import is_communication_error
from hangdoctor.analysis.align.rank import Rank
from hangdoctor.analysis.align.signatures import ASPECTS, family
from hangdoctor.model.code import Frame, RaisedError, Stack
from hangdoctor.model.layers import is_own_code
from hangdoctor.model.operations import Operation, SetupCall

Token = Callable[[Rank, Operation], Hashable]
"""It may use only the `_token_fields` of the operation."""
_token_fields = attrgetter("name", "site", "group", "peer", "tag")

_GAVE_UP = ("TimeoutError", "Empty", "EOFError", "BrokenPipeError", "ConnectionResetError")
_REPEATS = 3
_CONTEXT = 16
_RUNNERS = ("/multiprocessing/process.py", "/_pytest/runner.py")
_SPAWN_COMMAND = ("<string>", 1)


def step_token(rank: Rank, operation: Operation) -> Hashable:
    """The same step of the program, from whichever caller."""
    return family(operation.name), rank.site(operation)[:1]


def site_token(rank: Rank, operation: Operation) -> Hashable:
    return family(operation.name), rank.site(operation)


def own_step_token(rank: Rank, operation: Operation) -> Hashable:
    link = (operation.peer, operation.tag) if operation.counted_apart else None
    return step_token(rank, operation), operation.group, link


def before(rank: Rank, operation: Operation) -> list[Operation]:
    """What the same thread issued earlier."""
    logical_thread = rank.logical_thread(operation.thread)
    earlier = [op for op in rank.process.operations if op.entered_ns < operation.entered_ns]
    return [op for op in earlier if op.thread == operation.thread or rank.logical_thread(op.thread) == logical_thread]


def left_out_sites(rank: Rank) -> set[int]:
    return set(rank.process.left_out.sites if rank.process.left_out else ())


def has_gap_before(rank: Rank, operation: Operation) -> bool:
    left_out = rank.process.left_out
    return left_out is not None and 0 < left_out.queue_ns < operation.entered_ns


def loop_of(tokens: Sequence[Hashable]) -> Sequence[Hashable]:
    """The body of the loop that the sequence ends in, starting with what would come next.
    It must have run three times; of nested loops, the one that explains most is taken."""
    text = tokens[::-1]
    overlap = [0] * len(text)  # Z-algorithm: how far the text matches itself shifted by each period
    left = right = best = best_reach = 0
    for period in range(1, len(text) // _REPEATS + 1):
        length = min(right - period, overlap[period - left]) if period < right else 0
        while period + length < len(text) and text[length] == text[period + length]:
            length += 1
        overlap[period] = length
        if period + length > right:
            left, right = period, period + length
        if length >= (_REPEATS - 1) * period and period + length > best_reach:
            best, best_reach = period, period + length
    return tokens[len(tokens) - best :]


def keeps_own_order(rank: Rank, operation: Operation, token: Token = own_step_token) -> bool | None:
    """None for an operation from outside the loop: that may be the job's next phase, and no departure."""
    if has_gap_before(rank, operation):
        return None
    history = [*before(rank, operation), operation]
    calls = list(map(_token_fields, history))
    numbers: dict[Hashable, int] = {}
    distinct = dict(zip(calls, history, strict=True))
    by_call = {call: numbers.setdefault(token(rank, op), len(numbers)) for call, op in distinct.items()}
    at, keeps = _last_turn(tuple(map(by_call.__getitem__, calls)))
    # A pipeline's schedule changes its order all the time.
    return None if history[at] is not operation and history[at].counted_apart else keeps


@functools.lru_cache(maxsize=64)  # ranks of one role have one pattern
def _last_turn(tokens: tuple[int, ...]) -> tuple[int, bool | None]:
    """The last place that a loop led up to, and whether what came there was due."""
    # A rank that skipped a call may get through a few more, on other groups, before it is stuck.
    for at in range(len(tokens) - 1, max(0, len(tokens) - _CONTEXT), -1):
        if loop := loop_of(tokens[:at]):
            return at, loop[0] == tokens[at] if tokens[at] in loop else None
    return -1, None


def keeps_own_arguments(rank: Rank, operation: Operation, aspect: str) -> bool | None:
    read, site = ASPECTS[aspect], site_token(rank, operation)
    loop = loop_of([read(op, False) for op in before(rank, operation) if site_token(rank, op) == site])
    return loop[0] == read(operation, False) if loop and not has_gap_before(rank, operation) else None


def departing(verdicts: Mapping[int, bool | None]) -> list[int]:
    """Those that depart, provided that every other rank is known to keep to its baseline."""
    odd = sorted(rank for rank, keeps in verdicts.items() if keeps is False)
    return odd if None not in verdicts.values() and len(odd) < len(verdicts) else []


def follows_peer(rank: Rank, operation: Operation, peer: Rank) -> bool | None:
    """Whether the peer did the same since the last collective of both. None if their roles differ."""
    mine = before(rank, operation)
    for index in range(len(mine) - 1, -1, -1):
        anchor = mine[index]
        shared = rank.groups.get(anchor.group)
        theirs = shared.collectives.get(peer.number, {}).get(anchor.seq or 0) if shared else None
        if theirs and not anchor.counted_apart:
            break
    else:
        return None
    earlier = [step_token(rank, op) for op in mine[: index + 1]][-_CONTEXT:]
    if earlier != [step_token(peer, op) for op in [*before(peer, theirs), theirs]][-_CONTEXT:]:
        return None
    since = [step_token(rank, op) for op in [*mine[index + 1 :], operation]]
    if has_gap_before(rank, operation):
        return None
    later = (op for op in peer.process.operations if op.entered_ns > theirs.entered_ns and not has_gap_before(peer, op))
    theirs_since = [step_token(peer, op) for op in later][: len(since)]
    if since == theirs_since:
        return True
    return None if since[: len(theirs_since)] == theirs_since else False


def new_exception(rank: Rank, call: Operation | SetupCall) -> RaisedError | None:
    """The exception in flight at this call, unless the rank has been working inside that handler for long."""
    if not call.exception:
        return None
    inside = sum(op.exception == call.exception and op.entered_ns < call.entered_ns for op in rank.process.operations)
    error = rank.error(call.exception) if inside < _REPEATS else None
    # A rank that gave up waiting for another is a victim, whatever it does next.
    return None if error is None or is_communication_error(error) or error.type in _GAVE_UP else error


def new_frames(rank: Rank, operation: Operation) -> list[Frame]:
    """The job's own frames of this call from under which the rank has not called its peers before."""
    with_peers = (op for op in before(rank, operation) if _went_well(op) and not _is_alone(rank, op))
    sites = {op.site for op in with_peers} | left_out_sites(rank)
    earlier = {frame for site in sites for frame in rank.process.sites.get(site, ())}
    # What lies outside a child's target or a test ran before the rank began, and may have no source, as under xdist.
    program = takewhile(lambda frame: not frame.file.endswith(_RUNNERS), rank.frames(operation))
    own = [frame for frame in program if is_own_code(frame)]
    # A deep call's outer frames come without the standard library's, so only this shows where a spawned child began.
    is_spawned = len(own) > 1 and (own[-1].file, own[-1].line) == _SPAWN_COMMAND
    return [frame for frame in (own[:-1] if is_spawned else own) if frame not in earlier]


def _is_alone(rank: Rank, operation: Operation) -> bool:
    group = rank.groups.get(operation.group)
    return group is not None and len(group.members) == 1


def _went_well(operation: Operation) -> bool:
    return operation.state in ("finished", "unknown")


def left_its_step(source: Rank, stack: Stack | None, waiter: Rank, operation: Operation) -> bool:
    """The source is back at the top of its loop, and the waiter at a call that comes further down it."""
    group, history = waiter.groups[operation.group], before(waiter, operation)
    theirs = group.collectives.get(source.number, {})
    earlier = (theirs.get(op.seq or 0) for op in history if op.site == operation.site and not op.counted_apart)
    partners = {source.frames(op)[::-1] for op in earlier if op}
    last = theirs.get((operation.seq or 0) - 1)
    if stack is None or last is None or len(partners) != 1 or operation.counted_apart:
        return False
    paths = (stack.frames[::-1], source.frames(last)[::-1], partners.pop())
    for now, issued, due in zip(*([frame for frame in path if is_own_code(frame)] for path in paths), strict=False):
        if not now == issued == due:
            same_function = len({(frame.file, frame.function) for frame in (now, issued, due)}) == 1
            return same_function and now.line < issued.line < due.line
    return False
