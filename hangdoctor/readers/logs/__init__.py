"""Reads logs and other text that a job or its user left behind, as a stream."""

from typing import BinaryIO

from msgspec.structs import replace

from hangdoctor.model.errors import InputError
from hangdoctor.model.logs import Logs
from hangdoctor.model.snapshot import Process, Snapshot
from hangdoctor.readers.logs.blocks import read_blocks
from hangdoctor.readers.logs.documents import Documents
from hangdoctor.readers.logs.gpus import NvidiaSmi, XidLines
from hangdoctor.readers.logs.identities import identify
from hangdoctor.readers.logs.messages import Messages
from hangdoctor.readers.logs.nccl_debug import NcclDebug
from hangdoctor.readers.logs.prefixes import split_line
from hangdoctor.readers.logs.record import Format, Record
from hangdoctor.readers.logs.stack_dumps import StackDumps
from hangdoctor.readers.logs.torchrun import Torchrun
from hangdoctor.readers.logs.tracebacks import Tracebacks
from hangdoctor.readers.logs.watchdog import Watchdog, without_repeats
from hangdoctor.readers.logs.world_size import WorldSize
from hangdoctor.readers.logs.wrapping import unwrap

_MAX_PROCESSES = 4096
_SINGLE_FORMATS = (Watchdog, Messages, NcclDebug, Tracebacks, Torchrun, XidLines, NvidiaSmi, WorldSize)


def _shapes(text: str) -> bytes:
    """Without their digits, most of a log's lines are the same few, so little is left to search for triggers."""
    return b"".join(dict.fromkeys(text.encode(errors="replace").translate(None, b"0123456789").split(b"\n")))


def _is_filler(raw: str) -> bool:
    """A progress bar may come between any two lines."""
    return not raw or ("%|" in raw and raw.rstrip().endswith("]") and "[rank" not in raw)


class LogReader:
    def __init__(self) -> None:
        self._record = record = Record()
        self._stack_dumps = StackDumps(record)
        self._formats: list[Format] = [kind(record) for kind in _SINGLE_FORMATS]
        self._formats += [Documents(record, self._stack_dumps), self._stack_dumps]
        self._triggers = [(_shapes(word), word, reader) for reader in self._formats for word in reader.TRIGGERS]
        self._listening: list[Format] = []
        self._has_read_any = False

    def read(self, name: str, stream: BinaryIO) -> list[str]:
        """Streams one file, and returns what it recognised. Raises InputError past a limit."""
        record = self._record
        record.file, record.recognised = record.file + 1, {}
        try:
            for block in read_blocks(stream):
                self._read_block(block)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        finally:
            for reader in self._formats:
                reader.flush()
                reader.listens_until = 0
            self._listening = []
        self._has_read_any |= bool(record.recognised)
        return list(record.recognised)

    def _read_block(self, block: str) -> None:
        shapes = _shapes(block)
        triggers = [(word, reader) for shape, word, reader in self._triggers if shape in shapes]
        if not triggers and not self._listening:
            return
        self._record.logs.is_deduplicated |= b"[repeated x across cluster]" in shapes
        for raw in unwrap(block.removesuffix("\n").split("\n")):
            readers = self._listening
            for word, reader in triggers:
                if word in raw and reader not in readers:
                    readers = [*readers, reader]
            if readers and not (readers is self._listening and _is_filler(raw)):
                self._read_line(raw, readers)

    def _read_line(self, raw: str, readers: list[Format]) -> None:
        self._record.line += 1
        for line in split_line(raw):
            for reader in readers:
                reader.feed(line)
        self._listening = [reader for reader in readers if reader.listens_until > self._record.line]
        for reader in readers:
            if 0 < reader.listens_until <= self._record.line:
                reader.listens_until = 0
                reader.flush()

    def add_to(self, snapshot: Snapshot) -> None:
        """Ranks that the snapshot already has gain only their hosts, so that no rule sees them otherwise."""
        if not self._has_read_any:
            return
        read = self._record.logs
        sizes = {rank.world_size for rank in snapshot.ranks if rank.world_size}
        snapshot.logs = logs = replace(
            read,
            timeouts=without_repeats(read.timeouts),
            launches=[launches for launches in read.launches if launches.latest],
            stack_dumps=self._stack_dumps.latest(),
            world_size=sizes.pop() if len(sizes) == 1 else read.world_size,
            stand_alone=not snapshot.processes and not snapshot.served,
        )
        snapshot.ras = snapshot.ras or self._record.ras
        identify(logs, snapshot)
        if logs.stand_alone:
            snapshot.processes = _dumped_processes(logs)
        else:
            _name_hosts(logs, snapshot)


def _dumped_processes(logs: Logs) -> list[Process]:
    """For the reports, which show stacks by process."""
    dumps = {dump.writer.pid: dump for dump in logs.stack_dumps if dump.writer.pid}
    has_equal_pids = len(dumps) < sum(bool(dump.writer.pid) for dump in logs.stack_dumps)
    if has_equal_pids or len(dumps) > _MAX_PROCESSES:
        return []
    return [
        Process(pid, 0, dump.writer.host, role="rank", rank=dump.writer.rank, history_unread=True, stacks=dump.stacks)
        for pid, dump in dumps.items()
    ]


def _name_hosts(logs: Logs, snapshot: Snapshot) -> None:
    hosts: dict[int | None, set[str]] = {}
    for end in logs.exits:
        hosts.setdefault(end.writer.rank, set()).add(end.writer.host)
    for rank in snapshot.ranks:
        if not rank.host and rank.rank is not None and len(hosts.get(rank.rank, ())) == 1:
            (rank.host,) = hosts[rank.rank]
