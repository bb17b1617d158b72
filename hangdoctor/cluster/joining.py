"""What a node sends for a round, and how the leader makes one diagnosis of it all, at the cost of what is distinct."""

import gc
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from msgspec import structs

from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.bundle.merge import longest_thresholds, merge
from hangdoctor.bundle.parts import decode_part, encode_part, encode_whole
from hangdoctor.bundle.trimming import DETAILED_UP_TO, trimmed
from hangdoctor.cluster.messages import Part
from hangdoctor.cluster.node_classes import NodeClasses
from hangdoctor.cluster.node_selection import NodeSelection, may_hold_for_all
from hangdoctor.cluster.node_summary import NodeSummary, summarise
from hangdoctor.model.diagnosis import Diagnosis
from hangdoctor.model.errors import InputError
from hangdoctor.model.heap import collector_paused
from hangdoctor.model.snapshot import Gap, Snapshot

SUMMARIES_ABOVE = DETAILED_UP_TO
"""Ranks."""
DETAILED_RANKS = 384
"""For how many ranks of a large job the leader reads the longer history."""
_MAX_PASSES = 5


def aged(snapshot: Snapshot, seconds: float) -> Snapshot:
    """For processes that have ended: the snapshot as it would be if it were taken that much later."""
    later_ns = int(seconds * 1e9)
    processes = [structs.replace(p, observed_ns=p.observed_ns + later_ns) for p in snapshot.processes]
    return structs.replace(snapshot, processes=processes)


def unreadable(host: str, error: Exception) -> Gap:
    return Gap(f"the evidence of node {host}", f"{error}; install the same version of hangdoctor on every node")


def part_of(round_number: int, snapshot: Snapshot) -> Part:
    if max((process.world_size or 0 for process in snapshot.processes), default=0) <= SUMMARIES_ABOVE:
        return Part(round_number, encode_part(snapshot))
    detailed = trimmed(snapshot, DETAILED_UP_TO)
    return Part(round_number, encode_part(detailed), summarise(detailed), encode_whole(detailed))


class Received(NamedTuple):
    """A large job's part is decoded only if the leader needs it."""

    host: str
    summary: NodeSummary | None
    read: Callable[[bool], Snapshot]
    """Takes whether the longer history is wanted."""


def received(host: str, part: Part, age_s: float = 0.0) -> Received:
    def read(in_detail: bool) -> Snapshot:
        snapshot = decode_part(part.detail if in_detail else part.content)
        return aged(snapshot, age_s) if age_s else snapshot

    if part.summary:
        return Received(host, part.summary, read)
    whole = read(False)
    return Received(host, None, lambda _: whole)


class _Reader:
    """Decodes each part once, however often it is merged."""

    def __init__(self, parts: Sequence[Received], order: Sequence[int]) -> None:
        self._parts, self._order, self._room = parts, order, DETAILED_RANKS
        self._read: dict[int, Snapshot | Gap] = {}

    def _decode(self, part: Received) -> Snapshot | Gap:
        in_detail = self._room > 0
        self._room -= len(part.summary.ranks) if part.summary else 0
        try:
            return part.read(in_detail)
        except InputError as error:
            return unreadable(part.host, error)

    def merged(self, nodes: Container[int]) -> Snapshot:
        """The first in the order are read in detail."""
        wanted = [node for node in self._order if node in nodes]
        self._read |= {node: self._decode(self._parts[node]) for node in wanted if node not in self._read}
        read = [self._read[node] for node in wanted]
        merged = merge([each for each in read if isinstance(each, Snapshot)])
        merged.gaps += [each for each in read if isinstance(each, Gap)]
        return merged


def _by_representatives(parts: Sequence[Received], classes: NodeClasses) -> tuple[Snapshot, Diagnosis] | None:
    """Reads more nodes until no finding points to one that has not been read."""
    selection, reader = NodeSelection(classes), _Reader(parts, classes.most_telling_first())
    thresholds = [part.summary.thresholds for part in parts if part.summary and part.summary.thresholds]
    for _ in range(_MAX_PASSES):
        if not (classes.can_stand_for_job and selection.is_worthwhile):
            break
        merged = reader.merged(selection.nodes)
        merged.rank_classes, merged.thresholds = selection.rank_classes(), longest_thresholds(thresholds)
        diagnosis = diagnose(merged)
        if diagnosis.state not in ("hung", "failed") or not all(map(may_hold_for_all, diagnosis.findings)):
            break
        if not selection.extend_for(diagnosis.findings):
            return merged, diagnosis
        gc.collect()  # the analysis leaves cycles, and the collector is paused
    return None


@collector_paused()
def join(own: Received, others: Iterable[Received]) -> tuple[Snapshot, Diagnosis]:
    """The snapshot always has the leader's own processes."""
    parts = [own, *sorted(others, key=lambda part: part.summary.ranks if part.summary else [])]
    every_node = range(len(parts))
    if not any(part.summary for part in parts):
        merged = _Reader(parts, every_node).merged(every_node)
        return merged, diagnose(merged)
    classes = NodeClasses([part.summary or NodeSummary(needs_every_rank=True) for part in parts])
    if classes.can_stand_for_job and (joined := _by_representatives(parts, classes)):
        return joined
    merged = _Reader(parts, classes.most_telling_first()).merged(every_node)
    return merged, diagnose(merged)
