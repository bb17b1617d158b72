"""Turns the Flight Recorder dumps of one job into its ranks. A dump tells neither its rank nor its time."""

from collections.abc import Iterator, Sequence

from hangdoctor.model.batches import fold_batches
from hangdoctor.model.operations import Group
from hangdoctor.model.snapshot import Process
from hangdoctor.readers import dump_counters, dump_gloo
from hangdoctor.readers.dump_choice import STALE, DumpFile, by_rank
from hangdoctor.readers.dump_trimming import with_entries
from hangdoctor.readers.flight_recorder import operation

_LONG_AFTER_NS = 3600 * 10**9
_AT_ONCE_NS = 2 * 10**9


class _Groups:
    """Who the members are. gloo's dumps list none."""

    def __init__(self, ranks: dict[int, list[DumpFile]], world_size: int) -> None:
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
        self.world = tuple(range(max([*ranks, *highest, world_size - 1]) + 1))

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
        later_record, something_later_is_over = record, something_later_is_over or bool(is_over)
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


def _read(ranks: dict[int, list[DumpFile]], world_size: int = 0) -> tuple[list[Process], list[DumpFile]]:
    groups, kept = _Groups(ranks, world_size), [file for files in ranks.values() for file in files]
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
    dump_gloo.doubt_last_operations(processes)
    earlier = (file for rank in dump_gloo.earlier_ranks(processes) for file in ranks[rank] if file.is_of_host)
    return processes, [*_disagreeing(ranks, views[False]), *earlier]


def read_ranks(files: Sequence[DumpFile]) -> list[Process]:
    """Notes in a file's `input` why it was left out."""
    dumps = with_entries([file.dump for file in files])
    files = [file._replace(dump=dump) for file, dump in zip(files, dumps, strict=True)]
    processes, stale = _read(by_rank(files))
    for file in stale:
        file.input.skipped = f"{STALE}: their counts contradict it"
    if not stale:
        return processes
    world_size = max(process.world_size or 0 for process in processes)
    processes, stale = _read(by_rank([file for file in files if not file.input.skipped]), world_size)
    for process in processes if stale else ():  # each is of another moment
        process.history_unread, process.operations = True, []
    return processes
