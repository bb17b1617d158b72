"""Makes one snapshot of the parts that the nodes of one launch collected. Times stay on each host's own clock."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import astuple, replace

from hangdoctor.model.hardware import Hardware
from hangdoctor.model.nodes import Silence
from hangdoctor.model.snapshot import Gap, Node, Patience, Process, Snapshot

_Hosted = TypeVar("_Hosted", Process, Gap, Hardware)


@dataclass(eq=False)
class _Share:
    """What one part holds of one node."""

    part: Snapshot
    node: Node
    processes: list[Process] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    hardware: list[Hardware] = field(default_factory=list)

    @property
    def identities(self) -> set[Hashable]:
        """Containers may have one host name and equal pids, so a node is known by the processes that it ran."""
        telling = [p for p in self.processes if p.role in ("rank", "engine")] or self.processes
        return {(self.node.hostname, p.pid, p.started_ns, p.rank) for p in telling} or {self.node.hostname}

    @property
    def observed_ns(self) -> int:
        return max((process.observed_ns for process in self.processes), default=0)

    @property
    def worth(self) -> tuple[int, int, int, int]:
        """The latest look counts, and of one look the fullest copy."""
        operations = sum(len(process.operations) for process in self.processes)
        return self.observed_ns, operations, len(self.processes), len(self.gaps)

    @property
    def order(self) -> tuple[bool, int, str, list[tuple[int, int]]]:
        ranks = [process.rank for process in self.processes if process.role == "rank" and process.rank is not None]
        starts = sorted((process.pid, process.started_ns) for process in self.processes)
        return not ranks, min(ranks, default=0), self.node.hostname, starts


def _nodes_of(part: Snapshot) -> list[Node]:
    names = dict.fromkeys(process.host for process in (*part.watched, *part.processes) if process.host)
    times = part.interrupted_ns, part.patience.counting_from_ns, part.patience.progress_from_ns
    return [Node(name, name, part.host, *times, part.later_endings) for name in names or [part.host.get("name", "")]]


def _shares(part: Snapshot) -> Iterable[_Share]:
    shares = {node.host: _Share(part, node) for node in part.nodes or _nodes_of(part)}
    first = next(iter(shares.values()))
    for process in part.processes:
        shares.get(process.host, first).processes.append(process)
    for gap in part.gaps:
        shares.get(gap.host, first).gaps.append(gap)
    for hardware in part.hardware:
        shares.get(hardware.host, first).hardware.append(hardware)
    return shares.values()


def _copies_by_node(parts: Sequence[Snapshot]) -> list[list[_Share]]:
    """The best copy of each node comes first, and the nodes in the order of their ranks."""
    known: dict[Hashable, list[_Share]] = {}
    nodes = []
    for share in sorted((share for part in parts for share in _shares(part)), key=lambda s: s.worth, reverse=True):
        identities = share.identities
        copies = next((known[identity] for identity in identities if identity in known), [])
        if not copies:
            nodes.append(copies)
        copies.append(share)
        known |= dict.fromkeys(identities, copies)
    return sorted(nodes, key=lambda copies: copies[0].order)


def _labels(names: list[str]) -> Iterator[str]:
    totals, seen = Counter(names), Counter[str]()
    for name in names:
        seen[name] += 1
        yield name if name and totals[name] == 1 else f"{name or 'node'}#{seen[name]}"


def _on(host: str, records: list[_Hosted]) -> list[_Hosted]:
    return [record if record.host == host else replace(record, host=host) for record in records]


def _most_patient(parts: Sequence[Snapshot]) -> Patience:
    """When a wait began to count is each node's own."""
    given = [part.patience for part in parts]
    longest_s, chosen_by_user = max((patience.stall_after_s, patience.chosen_by_user) for patience in given)
    budgets = dict(sorted(budget for patience in given for budget in patience.phase_budgets.items()))
    progress_s = max(patience.progress_s or patience.stall_after_s for patience in given)
    return Patience(longest_s, chosen_by_user, budgets, progress_s=None if progress_s == longest_s else progress_s)


def _silences(labels: dict[_Share, str], processes: list[Process]) -> list[Silence]:
    """That of a node whose part has arrived after all is kept, since it shows a cut link."""
    hosts = {process.rank: process.host for process in processes if process.role == "rank"}
    renamed: dict[int, dict[str, str]] = defaultdict(dict)
    for share, label in labels.items():
        renamed[id(share.part)][share.node.host] = label
    heard = [
        replace(
            silence,
            host=next((hosts[rank] for rank in silence.ranks if rank in hosts), silence.host),
            heard_by=renamed[key].get(silence.heard_by, silence.heard_by),
        )
        for key, part in {id(share.part): share.part for share in labels}.items()
        for silence in part.silences
    ]
    return list({(s.ranks, s.host, s.heard_by): s for s in sorted(heard, key=astuple)}.values())


def merge(parts: Sequence[Snapshot]) -> Snapshot:
    """The parts may come in any order, more than once, or already merged with others. None is changed."""
    copies_by_node = _copies_by_node(parts)
    merged, labels = Snapshot([], _most_patient(parts)), dict[_Share, str]()
    names = [copies[0].node.hostname for copies in copies_by_node]
    for copies, label in zip(copies_by_node, _labels(names), strict=True):
        best = copies[0]
        labels.update(dict.fromkeys(copies, label))
        endings = {pid: ending for copy in reversed(copies) for pid, ending in copy.node.later_endings.items()}
        merged.nodes.append(replace(best.node, host=label, later_endings=endings))
        merged.processes += _on(label, best.processes)
        same_look = (copy for copy in copies if copy.observed_ns == best.observed_ns)
        merged.gaps += dict.fromkeys(gap for copy in same_look for gap in _on(label, copy.gaps))
        merged.hardware += _on(label, best.hardware)
    merged.processes.sort(key=lambda process: (process.role != "rank", process.rank or 0))
    merged.silences = _silences(labels, merged.processes)
    for share, label in labels.items():
        part = share.part
        if part.served and not merged.served and part.served.host in ("", share.node.host):
            merged.served = replace(part.served, host=label)
        if part.ras and not merged.ras and part.ras.host in ("", share.node.host):
            merged.ras = replace(part.ras, host=label)
    ordered = list({id(share.part): share.part for share in labels}.values())
    for part in reversed(ordered):
        for file, lines in part.sources.items():
            merged.sources.setdefault(file, {}).update(lines)
    merged.name, merged.host = ordered[0].name, merged.nodes[0].facts
    merged.post_mortem = any(part.post_mortem for part in parts)
    merged.watched_s = min((part.watched_s for part in parts if part.watched_s), default=0.0)
    merged.logs = next((part.logs for part in ordered if part.logs), None)
    merged.inputs = list({noted.name: noted for part in ordered for noted in part.inputs}.values())
    merged.launch = max(filter(None, (part.launch for part in parts)), key=astuple, default=None)
    return merged
