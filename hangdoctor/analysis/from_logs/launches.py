"""Compares the collectives that NCCL logs under NCCL_DEBUG_SUBSYS=COLL."""

from collections import Counter
from collections.abc import Iterator

from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.from_logs.names import listed, name_writers, pids_of, ranks_of
from hangdoctor.model.diagnosis import Finding
from hangdoctor.model.logs import Launches, Logs


def _by_position(launches: Launches) -> dict[int, str]:
    """opCount stands still on one node, so lines are counted where the log has them from the start."""
    latest = launches.latest
    if launches.communicator:
        return {launches.count - len(latest) + 1 + index: launch.operation for index, launch in enumerate(latest)}
    counts = Counter(launch.op_count for launch in latest)
    return {launch.op_count: launch.operation for launch in latest if launch.op_count and counts[launch.op_count] == 1}


def _communicators(logs: Logs) -> Iterator[list[Launches]]:
    """With no id, those of one size may be one, unless more of them are seen than it has members."""
    candidates: dict[tuple[str, int], list[Launches]] = {}
    for launches in logs.launches:
        candidates.setdefault((launches.communicator, launches.size), []).append(launches)
    for (_, size), members in candidates.items():
        if 1 < len(members) <= size and len({(member.writer, member.device) for member in members}) == len(members):
            yield members


def _who(side: list[Launches]) -> str:
    device = f" (device {side[0].device})" if len(side) == 1 else ""
    return name_writers(member.writer for member in side) + device


def _mismatch(members: list[Launches]) -> Finding | None:
    positions: dict[int, dict[str, list[Launches]]] = {}
    for member in members:
        for position, operation in _by_position(member).items():
            positions.setdefault(position, {}).setdefault(operation, []).append(member)
    differing = sorted(position for position, sides in positions.items() if len(sides) > 1)
    if not differing:
        return None
    first, name, size = differing[0], members[0].communicator, members[0].size
    sides = sorted(positions[first].items(), key=lambda side: -len(side[1]))
    where = f"collective {first} of NCCL communicator {name}" if name else f"opCount {first:#x} ({first})"
    calls = listed([f"{_who(side)} called {operation}" for operation, side in sides[:3]])
    finding = Finding(kind="mismatch", confidence="possible", culprits=[], headline=f"at {where}, {calls}")
    if differing[1:]:
        finding.evidence.append(f"They differ at {words.count(len(differing) - 1, 'later position')} too.")
    before = positions.get(first - 1, {})
    agreed_before = first == 1 or sum(map(len, before.values())) == size
    if not name:
        finding.evidence.append(
            f"That is a mismatch if they share one communicator. Each has {size} ranks, but pointers do not tell. "
            "The lines give devices, not ranks."
        )
        finding.advice.append("Add INIT to NCCL_DEBUG_SUBSYS, and keep the log from its start.")
    elif agreed_before and 2 * len(sides[0][1]) > size:
        odd = [member.writer for _, side in sides[1:] for member in side]
        finding.culprits, finding.culprit_pids = ranks_of(odd), pids_of(odd)
        finding.evidence.append(
            f"The first of those calls was made by {len(sides[0][1])} of its {size} members. "
            "Positions are counted from the log's lines, and hold only if none was lost."
        )
    finding.advice.append("Look for a branch, or a number of batches, that differs between these processes.")
    return finding


def find(logs: Logs) -> Finding | None:
    if logs.is_deduplicated:
        return None
    return next(filter(None, map(_mismatch, _communicators(logs))), None)


def observe(logs: Logs) -> Iterator[str]:
    for members in _communicators(logs):
        counts = {member.count for member in members}
        if members[0].communicator and len(counts) > 1:
            behind = [member for member in members if member.count == min(counts)]
            yield (
                f"On NCCL communicator {members[0].communicator}, the log has {min(counts)} collectives of "
                f"{_who(behind)}, and up to {max(counts)} of others. One that lags may only wait, or its lines be lost."
            )
            return
