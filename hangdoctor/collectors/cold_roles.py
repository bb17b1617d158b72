"""Tells the ranks of an attached job from their launchers and children, and numbers them. It never guesses."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from hangdoctor.collectors import blocked_calls, procfs, rank_clues
from hangdoctor.collectors.cold_process import ColdProcess
from hangdoctor.collectors.discovery import Host
from hangdoctor.collectors.oom import OomWatch
from hangdoctor.model.snapshot import Ending, Gap, Process, Role

_BACKEND_THREAD = re.compile(r"(?i)gloo|nccl")
_BACKEND_THREADS = 4  # the main one, gloo's loop and two workers


def _is_in_setup(cold: ColdProcess) -> bool:
    return any(frame.function == "init_process_group" for stack in cold.process.stacks for frame in stack.frames)


def _has_joined(cold: ColdProcess) -> bool:
    """A fork inherits the groups, but not their threads."""
    threads = cold.process.threads
    has_threads = len(threads) >= _BACKEND_THREADS or any(_BACKEND_THREAD.search(thread.name) for thread in threads)
    is_copy = cold.seen.stat.forked and not has_threads and not cold.process.ending
    return not _is_loader(cold) and (_is_in_setup(cold) or (bool(cold.state.groups) and not is_copy))


def _is_loader(cold: ColdProcess) -> bool:
    frames = (frame for stack in cold.process.stacks for frame in stack.frames)
    return any(frame.function == "_worker_loop" and "/torch/utils/data/" in frame.file for frame in frames)


def _launched_rank(cold: ColdProcess) -> int | None:
    found = rank_clues.from_environment(cold.environment)
    return found[0] if found else None


def _choose_ranks(host: Host, colds: Mapping[int, ColdProcess], candidates: set[int]) -> list[ColdProcess]:
    # Of processes with the very same groups and rank, the later ones are forks with threads of their own.
    eldest = {
        (cold.state.rank, *cold.state.groups) if cold.state.rank is not None else cold.seen.pid: cold.seen.pid
        for cold in sorted(colds.values(), key=lambda cold: (cold.seen.stat.start_ticks, cold.seen.pid), reverse=True)
        if cold.seen.pid in candidates and _has_joined(cold)
    }
    joined = set(eldest.values())
    above = {pid: [parent.pid for parent in host.ancestors(colds[pid].seen)] for pid in candidates}
    launchers = {parent for pid in joined for parent in above[pid]}
    parents = {above[pid][0] for pid in joined if above[pid]}
    waiting = set()
    for pid in candidates - joined - launchers:
        cold, seen = colds[pid], colds[pid].seen
        is_heir = bool(cold.state.groups) or (seen.stat.forked and rank_clues.from_environment(seen.environment))
        is_housekeeping = any(word in " ".join(seen.command) for word in ("resource_tracker", "hangdoctor.cli"))
        has_clue = _launched_rank(cold) is not None or rank_clues.title_axes(seen.command) is not None
        is_peer = not joined or seen.stat.parent_pid in parents - joined
        if not (is_heir or is_housekeeping or _is_loader(cold)) and (
            has_clue or (is_peer and joined.isdisjoint(above[pid]))
        ):
            waiting.add(pid)
    # Children inherit a launcher's variables, so of those with one value the outermost is the rank.
    for pid in sorted(waiting, key=lambda pid: -len(above[pid])):
        rank = _launched_rank(colds[pid])
        holders = [other for other in joined | waiting.intersection(above[pid]) if _launched_rank(colds[other]) == rank]
        if rank is not None and holders:
            waiting.discard(pid)
    return [colds[pid] for pid in sorted(joined | waiting)]


def _first(numbers: Iterator[int | None]) -> int | None:
    return next((number for number in numbers if number is not None), None)


def _number(ranks: list[ColdProcess]) -> None:
    """Each source in turn, the surest first. One that gives a number twice is not counting global ranks."""
    titles = {c.seen.pid: axes for c in ranks if (axes := rank_clues.title_axes(c.seen.command)) is not None}
    titled = rank_clues.from_titles(titles)
    sources: list[Callable[[ColdProcess], int | None]] = [
        lambda cold: _first(map(blocked_calls.rank_in_setup, cold.looks)),
        _launched_rank,
        lambda cold: titled.get(cold.seen.pid),
        lambda cold: rank_clues.from_arguments(cold.seen.command),
        lambda cold: _first(map(blocked_calls.rank_argument, cold.looks)),
    ]
    for cold in ranks:
        cold.process.rank = cold.state.rank
        launched = rank_clues.from_environment(cold.environment)
        world = cold.state.world[0].members if cold.state.world else None
        cold.process.world_size = len(world) if world else launched[1] if launched else None
    for source in sources:
        said = {cold: number for cold in ranks if (number := source(cold)) is not None}
        known = [cold.process.rank for cold in ranks if cold not in said and cold.process.rank is not None]
        is_contradicted = any(cold.process.rank not in (None, number) for cold, number in said.items())
        if not is_contradicted and max(Counter([*said.values(), *known]).values(), default=1) == 1:
            for cold, number in said.items():
                cold.process.rank = number


def assign_roles(host: Host, colds: Mapping[int, ColdProcess], candidates: set[int]) -> list[ColdProcess]:
    ranks = _choose_ranks(host, colds, candidates)
    launchers = {parent.pid for cold in ranks for parent in host.ancestors(cold.seen)}
    for pid, cold in colds.items():
        others: Role = "launcher" if pid in launchers else "loader worker" if _is_loader(cold) else "helper"
        cold.process.role = "rank" if cold in ranks else others
    _number(ranks)
    return ranks


def departed_ranks(host: Host, ranks: list[ColdProcess], gaps: list[Gap]) -> list[Process]:
    """Those that the launcher started on this host, that joined the job, and that have no process now."""
    first = ranks[0]
    variables = (("LOCAL_RANK", "LOCAL_WORLD_SIZE"), ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"))
    places = [[rank_clues.number(first.environment, name) for name in names] for names in variables]
    local, count = next((place for place in places if None not in place), (None, None))
    size, rank = first.process.world_size, first.process.rank
    if local is None or count is None or rank is None or not size or not first.state.groups:
        return []
    # Only torchrun is sure to give a host adjacent ranks.
    if any(cold.process.rank is None for cold in ranks) or not (
        count == size or "TORCHELASTIC_RUN_ID" in first.environment
    ):
        return []
    siblings = [seen for seen in host.processes.values() if seen.stat.parent_pid == first.seen.stat.parent_pid]
    if any(not seen.is_readable and not seen.stat.has_ended for seen in siblings):
        return []
    here = range(size) if count == size else range(rank - local, rank - local + count)
    gone = sorted(set(here) - {cold.process.rank for cold in ranks})
    zombies, now_ns = [seen for seen in siblings if seen.stat.has_ended], first.process.observed_ns
    departed = [Process(0, now_ns, first.process.host, role="rank", rank=n, ending=Ending(now_ns)) for n in gone]
    if len(gone) == len(zombies) == 1:
        departed[0].pid, departed[0].ending = (
            zombies[0].pid,
            procfs.ending_from_status(zombies[0].stat.wait_status, now_ns),
        )
    if gone and (kills := OomWatch(first.seen.pid).kills()):
        gaps.append(Gap("whom the out-of-memory killer struck", f"it has struck {kills} times here; see `dmesg`"))
    return departed
