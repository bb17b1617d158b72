"""Sorts the processes of a journal folder into jobs, and tells ranks from the processes around them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from hangdoctor.journal.reader import Identity
from hangdoctor.model.snapshot import Process, Role

LOADER_TARGET = "torch.utils.data._utils.worker._worker_loop"


def _ancestors(pid: int, identities: Mapping[int, Identity]) -> Iterator[int]:
    seen = {pid}
    while pid in identities and (pid := identities[pid].parent_pid) not in seen:
        seen.add(pid)
        yield pid


def _ranks_by_world(identities: Mapping[int, Identity]) -> dict[str, list[int]]:
    """A process that only inherited a rank, and started the one that uses it, is a launcher."""
    claimants = {pid: identity for pid, identity in identities.items() if identity.rank is not None}
    launchers = {ancestor for pid in claimants for ancestor in _ancestors(pid, identities)}
    initialised = {(known.world, known.rank) for known in claimants.values() if known.initialised}
    worlds = defaultdict(list)
    for pid, known in claimants.items():
        if known.initialised or (pid not in launchers and (known.world, known.rank) not in initialised):
            worlds[known.world].append(pid)
    return worlds


def _split_attempts(ranks: list[int], identities: Mapping[int, Identity], ended: Mapping[int, int]) -> list[list[int]]:
    """A rank that comes back after its last holder has ended belongs to a new launch."""
    attempts: list[list[int]] = [[]]
    for pid in sorted(ranks, key=lambda pid: identities[pid].started_ns):
        known = identities[pid]
        holders = [other for other in attempts[-1] if identities[other].rank == known.rank]
        if any(ended.get(other, known.started_ns) < known.started_ns for other in holders):
            attempts.append([])
        attempts[-1].append(pid)
    return attempts


def without_ranks(identities: Mapping[int, Identity]) -> dict[int, Role]:
    """The roles in a job that has no ranks. A process that does all the work by itself counts as rank 0."""
    reporting = [pid for pid, known in identities.items() if known.reports]
    is_alone = len(reporting) == 1 and not identities[reporting[0]].title
    own: Role = "rank" if is_alone else "engine"
    return {pid: own if pid in reporting else "helper" for pid in identities} if reporting else {}


def cast(process: Process, role: Role) -> Process:
    process.role = role
    if role == "rank" and process.rank is None:
        process.rank, process.world_size = 0, 1
    return process


def sort_into_jobs(identities: Mapping[int, Identity], ended: Mapping[int, int]) -> list[dict[int, Role]]:
    """Gives each job's processes with their roles, the oldest job first. `ended` has times, by pid."""
    attempts = [
        attempt
        for ranks in _ranks_by_world(identities).values()
        for attempt in _split_attempts(ranks, identities, ended)
    ]
    all_ranks = {pid for attempt in attempts for pid in attempt}
    jobs = []
    for attempt in sorted(attempts, key=lambda attempt: identities[attempt[0]].started_ns):
        roles: dict[int, Role] = dict.fromkeys(attempt, "rank")
        launchers = {ancestor for pid in attempt for ancestor in _ancestors(pid, identities)}
        for pid in identities.keys() - all_ranks:
            if pid in launchers:
                roles[pid] = "launcher"
                continue
            nearest = next((up for up in _ancestors(pid, identities) if up in all_ranks or up in launchers), None)
            if nearest in launchers or nearest in attempt:
                roles[pid] = "loader worker" if identities[pid].target == LOADER_TARGET else "helper"
        for pid in identities.keys() - all_ranks:
            if identities[pid].reports and (pid in roles or len(attempts) == 1) and roles.get(pid) != "loader worker":
                roles[pid] = "engine"
        jobs.append(roles)
    return jobs or list(filter(None, [without_ranks(identities)]))
