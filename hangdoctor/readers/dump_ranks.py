"""Turns the Flight Recorder dumps of one job into its ranks. A dump tells neither its rank nor its time."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hangdoctor.model.batches import fold_batches
from hangdoctor.model.operations import Group
from hangdoctor.model.snapshot import Input, Process
from hangdoctor.readers import dump_counters
from hangdoctor.readers.dump_trimming import with_entries
from hangdoctor.readers.flight_recorder import MAX_RANKS, Dump, operation

_NUMBER = re.compile(r"(\d{1,9})(?:\.(?:[a-z]+|bz2))*$", re.IGNORECASE)
_LONG_AFTER_NS = 3600 * 10**9
_AT_ONCE_NS = 2 * 10**9


class DumpFile(NamedTuple):
    input: Input
    dump: Dump
    modified_ns: int

    @property
    def newest_ns(self) -> int:
        return self.dump.entries[-1][4] if self.dump.entries else 0

    @property
    def is_of_host(self) -> bool:
        """gloo and NCCL have a recorder each, so a rank may have two dumps."""
        return self.dump.entries[0][0].backend == "gloo" if self.dump.entries else "" in self.dump.groups


def _rank_of(file: DumpFile) -> int | None:
    """By the number that ends its name, unless its groups leave no doubt or rule that out."""
    named = int(found[1]) if (found := _NUMBER.search(file.input.name)) and int(found[1]) < MAX_RANKS else None
    groups = sorted((members for name, (_, members) in file.dump.groups.items() if members and name), key=len)
    if named is not None and all(named in members for members in groups):
        return named
    possible = [rank for rank in groups[0] if all(rank in members for members in groups[1:])] if groups else []
    return possible[0] if len(possible) == 1 else None


def _by_rank(files: Sequence[DumpFile]) -> dict[int, list[DumpFile]]:
    chosen: dict[tuple[int, bool], DumpFile] = {}
    for file in sorted(
        files, key=lambda file: (file.newest_ns or file.modified_ns, len(file.dump.sites)), reverse=True
    ):
        if (rank := _rank_of(file)) is None:
            file.input.skipped = "nothing tells its rank; end its name with the global rank, as torch does"
        elif (kept := chosen.setdefault((rank, file.is_of_host), file)) is not file:
            file.input.skipped = f"{kept.input.name} is a dump of rank {rank} too, and no older"
    ranks: dict[int, list[DumpFile]] = {}
    for (rank, _), file in sorted(chosen.items()):
        ranks.setdefault(rank, []).append(file)
    return ranks


class _Groups:
    """Who the members are. gloo's dumps list none."""

    def __init__(self, ranks: dict[int, list[DumpFile]]) -> None:
        self._listed: dict[str, dict[Sequence[int], tuple[int, ...]]] = {}
        self._users: dict[str, set[int]] = {}
        self.labels: dict[str, str] = {}
        for rank, file in ((rank, file) for rank, files in ranks.items() for file in files):
            for name, (label, members) in file.dump.groups.items():
                self.labels[name] = label
                if members and members not in self._listed.setdefault(name, {}):
                    self._listed[name][members] = tuple(members)
            for call in {id(entry[0]): entry[0] for entry in file.dump.entries}.values():
                self._users.setdefault(call.group, set()).add(rank)
                self.labels[call.group] = call.label
        highest = (max(members) for known in self._listed.values() for members in known.values())
        self.world = tuple(range(max([*ranks, *highest], default=-1) + 1))

    def members(self, name: str, rank: int) -> tuple[int, ...] | None:
        """Groups that were split from one parent share a name."""
        known = self._listed.get(name, {})
        if known:
            return next((members for listed, members in known.items() if rank in listed), None)
        if self.labels.get(name) == "default_pg" or name == "0":
            return self.world
        return tuple(sorted(users)) if rank in (users := self._users.get(name, ())) else None

    def on(self, is_of_host: bool, ranks: dict[int, list[DumpFile]]) -> list[str]:
        files = [file for own in ranks.values() for file in own if file.is_of_host == is_of_host]
        names = {name for file in files for name in file.dump.groups if name}
        return sorted(names | {name for file in files for name in {entry[0].group for entry in file.dump.entries}})


def _add_history(process: Process, file: DumpFile, views: dict[str, Group]) -> None:
    dump, first_site = file.dump, len(process.sites)
    # A name comes back after destroy_process_group, with another id.
    latest = {entry[0].group: entry[0].group_id for entry in dump.entries}
    operations, later_record, something_later_is_over = [], None, False
    for call, record, seq, p2p_seq, created_ns, is_over in reversed(dump.entries):
        # What a dump leaves out between two entries has finished.
        something_later_is_over |= later_record is not None and later_record > record + 1
        if (view := views.get(call.group)) and latest[call.group] == call.group_id:
            made = operation(call, view, seq, p2p_seq, created_ns, is_over)
            made.site += made.site and first_site
            made.awaited = not (something_later_is_over and made.counted_apart)  # it was only posted
            view.issued = max(view.issued, seq)
            operations.append(made)
        later_record, something_later_is_over = record, something_later_is_over or is_over
    for made in (operations := fold_batches(operations[::-1])):
        made.seq = None if made.counted_apart else made.seq
    process.operations = sorted([*process.operations, *operations], key=lambda made: made.entered_ns)
    process.sites |= {first_site + site: frames for site, frames in dump.sites.items()}
    process.versions |= {"nccl": dump.nccl_version} if dump.nccl_version and not file.is_of_host else {}


def _disagreeing(ranks: dict[int, list[DumpFile]], views: dump_counters.Views) -> Iterator[DumpFile]:
    """Of two dumps that cannot be of one moment, the older."""
    files = {rank: file for rank, own in ranks.items() for file in own if not file.is_of_host}
    for behind, ahead in dump_counters.contradictions(views):
        yield min(files[behind], files[ahead], key=lambda file: file.newest_ns)


def _read(ranks: dict[int, list[DumpFile]]) -> tuple[list[Process], list[DumpFile]]:
    groups, kept = _Groups(ranks), [file for files in ranks.values() for file in files]
    names = {is_of_host: groups.on(is_of_host, ranks) for is_of_host in (False, True)}
    # A file's own time is known to be that of the dump only if it is just after the last entry.
    was_moving = all(abs(file.modified_ns - file.newest_ns) < _AT_ONCE_NS for file in kept)
    observed_ns = max((file.newest_ns for file in kept), default=0) + (0 if was_moving else _LONG_AFTER_NS)
    processes: list[Process] = []
    views: dict[bool, dump_counters.Views] = {False: {}, True: {}}
    for rank, files in ranks.items():
        process = Process(0, observed_ns, role="rank", rank=rank, world_size=len(groups.world), from_dump=True)
        process.history_unread = not any(file.dump.entries or file.dump.status for file in files)
        for is_of_host, listed in names.items():
            file, own = next((file for file in files if file.is_of_host == is_of_host), None), {}
            for name in listed:
                if members := groups.members(name, rank):
                    own[name] = view = Group(len(process.groups) + 1, name, members, groups.labels[name])
                    view.backend, view.on_device = "gloo" if is_of_host else "nccl", not is_of_host
                    view.numbering, view.exact = "recorder", file is not None
                    process.groups.append(view)
            if file:
                _add_history(process, file, own)
                views[is_of_host][rank] = file.dump, own
        processes.append(process)
    for of_one_recorder in views.values():
        dump_counters.fill_in(of_one_recorder)
    return processes, list(_disagreeing(ranks, views[False]))


def read_ranks(files: Sequence[DumpFile]) -> list[Process]:
    """Notes in a file's `input` why it was left out."""
    dumps = with_entries([file.dump for file in files])
    files = [file._replace(dump=dump) for file, dump in zip(files, dumps, strict=True)]
    processes, stale = _read(_by_rank(files))
    for file in stale:
        file.input.skipped = "it is of an earlier moment or run than the other dumps: their counts contradict it"
    return _read(_by_rank([file for file in files if not file.input.skipped]))[0] if stale else processes
