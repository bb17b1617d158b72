"""Chooses the pieces that show one launch at one moment. A piece left out only thins the evidence, whereas one of
another launch or moment would get an innocent rank blamed."""

from collections.abc import Hashable, Sequence

from networkx.utils import UnionFind

from hangdoctor.coordinator.pieces import Piece
from hangdoctor.model.snapshot import Process

NEWER = "newer evidence was read; `hangdoctor compare` takes several bundles"
OTHER_JOB = "it is of another job"
OTHER_START = "it is of another start of the job"
EARLIER = "it is of an earlier moment, and its ranks have moved on since"
COVERED = "its processes are in other evidence that was read"
_OTHER_AGE = "its ranks' age is minutes from the others', so it may be of another start; attach on all nodes at once"
_RESTARTS = "TORCHELASTIC_RESTART_COUNT"


def _differ(one: object, other: object) -> bool:
    return bool(one and other and one != other)


def _other_job(one: Piece, other: Piece, are_connected: bool) -> str:
    if one.job and other.job:
        return OTHER_JOB if one.job != other.job else ""
    shared = one.marks.keys() & other.marks.keys()
    if name := next((name for name in sorted(shared) if one.marks[name] != other.marks[name]), ""):
        return f"{OTHER_JOB}, or of another start: its {name} differs"
    if _differ(one.world_size, other.world_size):
        return f"{OTHER_JOB}, or of another start: it has {other.world_size} ranks and not {one.world_size}"
    if not other.ranks or None in other.numbers:
        return "it has no numbered ranks to tell which job it is of"
    return OTHER_JOB if not (shared or are_connected) and one.snapshot.name != other.snapshot.name else ""


def _other_launch(one: Piece, other: Piece, are_connected: bool) -> str:
    """Why the second is not of the first one's launch, as far as labels tell."""
    if why := _other_job(one, other, are_connected):
        return why
    if one.attempt and other.attempt:
        return OTHER_START if one.attempt != other.attempt else ""
    # torchrun raises only the count of the node that failed, so counts may differ within one start.
    if _differ(one.variable(_RESTARTS), other.variable(_RESTARTS)) and not are_connected:
        return f"it may be of another start of the job: its {_RESTARTS} differs"
    if _differ(one.start, other.start):
        return OTHER_START
    if _differ(one.means, other.means):
        return f"it rests on {other.means} and the others on {one.means}, so their positions cannot be compared"
    return ""


def _connected(pieces: Sequence[Piece]) -> list[set[Piece]]:
    """Each set's ranks held the two ends of the same TCP connections, so they ran at one time."""
    sets: UnionFind[Hashable] = UnionFind()
    for piece in (piece for piece in pieces if piece.connections):
        sets.union(piece, *piece.connections)
    return [{piece for piece in tied if isinstance(piece, Piece)} for tied in sets.to_sets()]


def _of_last_start(pieces: Sequence[Piece]) -> Piece:
    """The first piece, unless a host has started the same job again since. Its clock is compared only with itself."""
    first = pieces[0]
    starts: dict[str, dict[str, int]] = {}
    for piece in (piece for piece in pieces if piece.attempt and piece.job == first.job):
        starts.setdefault(piece.attempt, {}).update({rank.host: rank.started_ns for rank in piece.ranks})
    last = first.attempt
    for attempt, by_host in starts.items() if last else ():
        common = by_host.keys() & starts[last].keys()
        if common and all(by_host[host] > starts[last][host] for host in common):
            last = attempt
    return next(piece for piece in pieces if (piece.job, piece.attempt) == (first.job, last))


def _of_one_age(first: Piece, pieces: Sequence[Piece]) -> list[Piece]:
    """A loop over many nodes takes minutes, so it is enough that each is as old as another."""
    found, rest = [first], [piece for piece in pieces if piece is not first]
    for known in found:
        fits = [(bool(known.attempt) and known.attempt == p.attempt) or p.is_as_old_as(known) for p in rest]
        found += [piece for piece, fit in zip(rest, fits, strict=True) if fit]
        rest = [piece for piece, fit in zip(rest, fits, strict=True) if not fit]
    return found


def _member(process: Process) -> Hashable:
    return process.rank if process.role == "rank" else (process.host, process.title, *process.command)


class _Choice:
    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces, self.left_out = list(pieces), dict[Piece, str]()

    def _leave_out(self, reasons: dict[Piece, str]) -> None:
        self.left_out |= {piece: why for piece, why in reasons.items() if why}
        self.pieces = [piece for piece in self.pieces if piece not in self.left_out]

    def _keep_those_like(self, first: Piece) -> None:
        sets = _connected(self.pieces)
        own = next((tied for tied in sets if first in tied), set())
        self._leave_out({p: _other_launch(first, p, p in own) for p in self.pieces if p is not first})
        held = {number for piece in own for number in piece.numbers}
        for tied in sets:
            if tied is not own and any(piece.numbers & held for piece in tied):
                self._leave_out(dict.fromkeys(tied.intersection(self.pieces), OTHER_START))

    def keep_launch(self) -> None:
        self._keep_those_like(first := _of_last_start(self.pieces))
        # One that never reached the others may fit several starts, and then goes with the newest.
        named = [piece for piece in self.pieces if piece.attempt and piece.is_as_old_as(first)]
        if named and not first.attempt:
            self._keep_those_like(first := named[0])
        coeval = set(_of_one_age(first, self.pieces))
        self._leave_out({p: NEWER if p.numbers & first.numbers else _OTHER_AGE for p in self.pieces if p not in coeval})

    def keep_last_incident(self) -> None:
        last = max(piece.incident for piece in self.pieces)
        self._leave_out({p: EARLIER for p in self.pieces if 0 < p.incident < last and not p.has_ended})

    def drop_overtaken(self) -> None:
        """Beside later evidence, ranks that have moved on since would seem to hold the job up.
        The parts of one joint look stand or fall together, since they may show a job that moves."""
        looks: dict[Hashable, list[Piece]] = {}
        for piece in self.pieces:
            looks.setdefault(piece.incident or piece, []).append(piece)
        furthest: dict[Hashable, int] = {}
        owners: dict[Hashable, Hashable] = {}
        for look, pieces in looks.items():
            for group, seq in (item for piece in pieces for item in piece.finished.items()):
                if seq > furthest.get(group, 0):
                    furthest[group], owners[group] = seq, look
        behind = []
        for look, pieces in looks.items():
            entered = (item for piece in pieces for item in piece.entered.items())
            if any(furthest.get(group, 0) > seq and owners[group] != look for group, seq in entered):
                behind += pieces
        if len(behind) == len(self.pieces):  # each is ahead in some group, as in a job that moves
            behind = [piece for pieces in list(looks.values())[1:] for piece in pieces]
        self._leave_out(dict.fromkeys(behind, EARLIER))

    def keep_each_process_once(self, among: Sequence[Piece]) -> None:
        taken: set[Hashable] = set()
        reasons = {}
        for piece in among:
            own = set(map(_member, piece.ranks or piece.snapshot.watched))
            if taken and (not own or not taken.isdisjoint(own)):
                reasons[piece] = COVERED if piece.job else NEWER
            else:
                taken |= set(map(_member, piece.snapshot.watched))
        self._leave_out(reasons)


def choose(pieces: Sequence[Piece]) -> tuple[list[Piece], dict[Piece, str]]:
    """They come newest first. Returns those that go with the first, the leading one first, and why the rest do not."""
    choice = _Choice(pieces)
    choice.keep_launch()
    choice.keep_last_incident()
    # Without an attempt's name, one that holds the same ranks may be an earlier run that had got further.
    choice.keep_each_process_once([piece for piece in choice.pieces if not piece.attempt])
    choice.drop_overtaken()
    choice.pieces.sort(key=lambda piece: (-piece.incident, -len(piece.numbers) * bool(piece.incident), not piece.job))
    choice.keep_each_process_once(choice.pieces)
    return choice.pieces, choice.left_out
