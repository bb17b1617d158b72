"""Coalesced operations, as the Flight Recorder lists them."""

from hangdoctor.model.operations import Operation

_BATCH_END = "coalesced"


def fold_batches(entries: list[Operation]) -> list[Operation]:
    """A closing entry carries the state of the entries that share its numbers."""
    ends = {(end.group, end.seq, end.batch): end for end in entries if end.name == _BATCH_END}
    members = [entry for entry in entries if entry.name != _BATCH_END]
    for entry in members:
        key = entry.group, entry.seq, entry.batch
        end = ends.get(key)
        entry.batch = 0
        if end and entry.state in ("issued", "unknown"):
            entry.state, entry.finished_ns, entry.batch = end.state, end.finished_ns, (end.seq or 0) + 1
    return members
