"""What the analysis looks at in one rank, divided by how much of it may differ between ranks that are alike."""

from hangdoctor.analysis.align.exits import is_communication_error, read_end, timed_out
from hangdoctor.analysis.align.rank import Rank
from hangdoctor.analysis.explain.links import MAY_DIFFER, MAY_DIFFER_BY_HOST
from hangdoctor.model.code import RaisedError
from hangdoctor.model.operations import Operation
from hangdoctor.model.snapshot import Process, last_facts

_MS = 1_000_000


def is_open(op: Operation) -> bool:
    return op.state not in ("finished", "unknown")


def _is_device_queue(process: Process, operations: list[Operation]) -> bool:
    """Each of them runs only after the one before it."""
    on_device = {view.id for view in process.groups if view.on_device and not view.foreign}
    are_in_order = all(op.state == "issued" and op.awaited and op.group in on_device for op in operations)
    return are_in_order and len({op.thread for op in operations}) == 1


def _error(error: RaisedError) -> object:
    """A failure of the network surfaces wherever the host happens to be."""
    return error.fate, error.type, is_communication_error(error) or error.frames[:1]


class RankState:
    """Ranks of one class have the same `reached` and `settings`. The leader reads some of each `variant`, and two
    with different details, which are the `stacks`, `counters` and `queue` of a host that is ahead of its device."""

    def __init__(self, process: Process, interrupted_ns: int) -> None:
        self.process, self._rank, self._interrupted_ns = process, Rank(0, process), interrupted_ns
        unfinished = list(filter(is_open, process.operations))
        self.is_host_ahead = _is_device_queue(process, unfinished)
        behind = unfinished[1:] if self.is_host_ahead else []
        self.queue = [op for op in behind if not op.started_ns and not (op.batch and op.batch == unfinished[0].batch)]
        queued = set(map(id, self.queue))
        self.reached = [op for op in process.operations if id(op) not in queued]
        self.waits = list(filter(is_open, self.reached))

    @property
    def settings(self) -> object:
        process = self.process
        variables = [
            (name, None if name in MAY_DIFFER_BY_HOST else value)
            for name, value in process.environment.items()
            if "NCCL_" in name and not MAY_DIFFER.fullmatch(name)
        ]
        return sorted(variables), process.versions, process.installation, process.links_complete

    @property
    def stacks(self) -> object:
        threads = {op.thread for op in self.waits}
        return [(s.frames, s.is_moving) for s in self.process.stacks if s.is_main or s.thread in threads]

    @property
    def counters(self) -> object:
        process = self.process
        launched = process.nccl and [communicator.launched for communicator in process.nccl.communicators]
        return launched, [(view.issued, view.completed, view.digest) for view in process.groups]

    @property
    def variant(self) -> object:
        """What it is doing, or how it has ended."""
        process, ending = self.process, self.process.ending
        work = [] if self.waits else sorted({activity.kind for activity in process.activities})
        streams = [(s.stands_before and s.stands_before.kind, bool(s.query_ns), s.error) for s in process.streams]
        nccl = process.nccl and [(c.size, c.troubles) for c in process.nccl.communicators]
        step = [phase.name for phase in process.phases], last_facts(process.notes).get("step")
        errors = list(map(_error, process.exceptions)), sorted({error.type for error in process.handled})
        end = ending and (ending.status, ending.signal, bool(ending.out_of_memory), ending.at_ns < self._interrupted_ns)
        return (
            (bool(self.waits), work, streams, nccl, step, bool(process.progress and process.progress.pending)),
            (errors, timed_out(self._rank), end, bool(process.leaving_ns), bool(self._interrupted_ns)),
            (process.stopped_by, process.gil_held),
        )

    def stops_ms(self, since_ns: int) -> list[int]:
        """Empty while it runs. Among ranks of one variant, the least of each of these marks the likeliest cause."""
        process = self.process
        if not process.ending:
            return [(process.heartbeat_ns - since_ns) // _MS] if process.stopped_by or process.gil_held else []
        end = read_end(self._rank)
        moments_ns = end.last_alive_ns, end.at_ns, *filter(None, [self._interrupted_ns])
        waited_ns = [end.at_ns - op.entered_ns for op in self.waits[:1]]
        return [ns // _MS for ns in (*(at_ns - since_ns for at_ns in moments_ns), *waited_ns)]
