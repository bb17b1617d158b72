"""Reads an NCCL trace's call log, in the same way as a journal's."""

from hangdoctor.journal import layout
from hangdoctor.journal.call_log import DigestFields
from hangdoctor.journal.nccl.file import Call, LoggedCall, TraceFile
from hangdoctor.journal.nccl.history import FIRST_GROUP_ID, to_operation
from hangdoctor.model.call_log import CallRange
from hangdoctor.model.operations import Excerpt, Group, Operation

_MODULUS = 1 << 32
_BLANK = Call._make(layout.TRACE_CALL.unpack(bytes(layout.TRACE_CALL.size)))


def read_digests(file: TraceFile) -> list[DigestFields]:
    return [(FIRST_GROUP_ID + serial, calls, position, sums) for serial, calls, position, sums in file.digests()]


class TraceLog:
    """A copy of one communicator's collectives."""

    def __init__(self, file: TraceFile, group: Group) -> None:
        self._group = group
        last = next((position for serial, _, position, _ in read_digests(file) if serial == group.id), 0)
        logged, self._kinds = file.logged_calls(group.id - FIRST_GROUP_ID), file.kinds()
        # A call that was logged after the digest was read gets a position far in the past.
        self._calls = {last - (last - c.position) % _MODULUS: c for c in logged if c.kind in self._kinds}

    def _operation(self, position: int, logged: LoggedCall) -> Operation:
        function, datatype = self._kinds[logged.kind]
        call = _BLANK._replace(seq=position, function=function, datatype=datatype)
        call = call._replace(entered_ns=logged.entered_ns, elements=logged.elements, peer=logged.peer)
        operation = to_operation(call, self._group)
        operation.state = "finished"
        return operation

    def range(self, first: int, last: int) -> CallRange:
        found, indexes = CallRange([], {}), dict[tuple[int, int, int], int]()
        for position, call in self._calls.items():
            if first <= position <= last:
                index = found.calls[position] = indexes.setdefault((call.kind, call.elements, call.peer), len(indexes))
                if index == len(found.distinct):
                    found.distinct.append(self._operation(position, call))
        return found

    def excerpt(self, position: int, length: int) -> Excerpt | None:
        """None if it has no call at that position."""
        if position not in self._calls:
            return None
        positions = (at for at in range(position - length + 1, position + 1) if at in self._calls)
        return Excerpt([self._operation(at, self._calls[at]) for at in positions], position)
