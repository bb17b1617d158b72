"""A TP x PP x DP job of any size with one fault, as the parts that its nodes collect. Its journals are full.

Every replica runs the same schedule, so one pipeline is timed, and only the last step is played on every rank. The
ranks differ in their latest times, in how far their hosts are ahead of their GPUs, and in how and when they end.
"""

import functools
import random
import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from hangdoctor.journal import layout
from hangdoctor.model.code import Frame, RaisedError, SourceLine, Stack
from hangdoctor.model.conditions import Thread
from hangdoctor.model.hardware import Gpu, Hardware, Port
from hangdoctor.model.nodes import Launch
from hangdoctor.model.operations import Group, Link, Operation, SetupCall, Tensor
from hangdoctor.model.progress import Counters
from hangdoctor.model.snapshot import Ending, Process, Snapshot, Thresholds
from hangdoctor.model.streams import CudaEvent, Stream

FAULTS = {
    "absent": "absent",
    "mismatch": "mismatch",
    "exited": "exited",
    "deadlock": "deadlock",
    "frozen": "frozen",
    "all dead": "exited",
    "transport": "transport",
    "world mismatch": "mismatch",
    "world transport": "transport",
    "world half absent": "absent",
}
"""Each with the kind of finding that it should give. The last ones strike in the whole job's collective."""
FULL_JOURNAL = layout.TAP_RING.slots + layout.RECORDER_RING.slots
TP = RANKS_A_NODE = 8
WORLD, TENSOR, DATA = 1, 2, 3

_START_NS, _CALL_NS, _SECOND = 18 * 10**17, 10**6, 10**9
_SKEWS_NS = [hours * 3600 * _SECOND + 1234567 * hours**2 for hours in (0, -9, 5, 1, -2)]
_LAYERS, _MICROBATCHES, _RUN_AHEAD, _THREAD = 6, 2, 200, 140_000_000_000_000
_JITTERED, _TIMEOUT_S = 260, 600
_TORCH = "/env/lib/python3.11/site-packages/torch"
_CALLERS = tuple(Frame(f"/app/model/part_{depth}.py", 10 * depth, f"forward_{depth}") for depth in range(28))
_IN_TORCH = Frame(f"{_TORCH}/distributed/distributed_c10d.py", 2900, "all_reduce")
_PARKED = (Frame("/env/lib/python3.11/threading.py", 327, "wait"), Frame("/env/lib/python3.11/queue.py", 171, "get"))
_THREADS = ("pt_nccl_watchdg", "pt_nccl_heartbt", "pt_autograd_", "cuda-EvtHandlr", "python")


class Call(NamedTuple):
    name: str
    group: int
    site: int
    size: int = 4096
    towards: int = 0
    """The stage before or after."""


def _step(stage, stages):
    calls = []
    for site, source in ((100, -1), (200, 1)):
        calls += [Call("recv", WORLD, site, towards=source)] * (0 <= stage + source < stages)
        calls += [Call("all_reduce", TENSOR, site + 1 + part) for part in range(8)] * _LAYERS
        calls += [Call("send", WORLD, site + 20, towards=-source)] * (0 <= stage - source < stages)
    gradients = [Call("reduce_scatter_tensor", DATA, 300), Call("all_gather_into_tensor", DATA, 301)]
    return [*calls * _MICROBATCHES, *gradients, Call("all_reduce", WORLD, 302, 1)]


def _line(call):
    return (call.name, call.towards) if call.towards else call.group


def _numbered(program):
    counts = Counter()
    for call in program:
        counts[_line(call)] += 1
        yield call, counts[_line(call)]


@functools.cache
def _path(site):
    return (_IN_TORCH, Frame("/app/train.py", site, "step"), *_CALLERS)


@functools.cache
def _tensors(size):
    return (Tensor("bfloat16", (16, size)),)


def _operation(call, seq, entered_ns, finished_ns):
    operation = Operation(call.name, call.group, seq, "finished", entered_ns, entered_ns + 9000, 0, finished_ns)
    operation.inputs, operation.site, operation.thread = _tensors(call.size), call.site, _THREAD
    operation.thread_name, operation.reduce_op = "MainThread", "SUM" if "reduce" in call.name else None
    return operation


def _jittered(operation, chance):
    """Every member has still entered it before any has finished it."""
    entered_ns = operation.entered_ns - chance.getrandbits(18)
    finished_ns = operation.finished_ns + chance.getrandbits(16)
    return replace(operation, entered_ns=entered_ns, returned_ns=entered_ns + 9000, finished_ns=finished_ns)


def _end(process, ending):
    if ending.at_ns <= process.observed_ns and not process.ending:
        process.ending, process.heartbeat_ns = ending, min(process.heartbeat_ns, ending.at_ns)
        process.stacks, process.stopped_by = [], ""


def _time_out(ranks, chance):
    """Each waiting rank's watchdog aborts it, unless the launcher has seen another rank's end first."""
    waits = ((rank, next((op for op in rank.operations if op.state != "finished"), None)) for rank in ranks)
    aborts = [(rank, op.entered_ns + int((_TIMEOUT_S + chance.uniform(0.01, 2)) * _SECOND)) for rank, op in waits if op]
    if not aborts:
        return
    seen_ns = min(at_ns for _, at_ns in aborts) + int(chance.uniform(0.1, 0.5) * _SECOND)
    for rank, at_ns in aborts:
        if at_ns < seen_ns:
            _end(rank, Ending(at_ns, signal="SIGABRT"))
    for rank in ranks:
        _end(rank, Ending(seen_ns + chance.getrandbits(20), signal="SIGTERM"))


@dataclass
class LargeJob:
    ranks: int
    fault: str
    stages: int = 8
    on_device: bool = True
    journal: int = FULL_JOURNAL
    in_every_replica: bool = False
    """The same rank of each replica has the fault."""
    watchdog_s: float = 0.0
    """The job is seen this long after the first timeout. It takes the watchdogs and launchers 3 s to end every rank."""
    seed: int = 0

    def __post_init__(self):
        self.replicas = self.ranks // TP // self.stages
        self._width, self._steps = TP * self.replicas, [_step(stage, self.stages) for stage in range(self.stages)]
        self._past_steps = self.journal // min(map(len, self._steps)) + 1
        self._programs = [list(_numbered(step * (self._past_steps + 4))) for step in self._steps]
        self.culprit = self._width * (self.stages // 2) + TP * (self.replicas // 2) + 3
        self._faulty = range(self.ranks // 2, self.ranks) if "half" in self.fault else [self.culprit]
        if self.in_every_replica:
            self._faulty = range(first := self._width * (self.stages // 2) + 3, first + self._width - 3, TP)
        self.culprits = [] if "transport" in self.fault else list(self._faulty)
        self._own_program, self._stops_at = self._plant()
        self._times = self._time_one_pipeline()

    def _plant(self):
        step = self._steps[self.culprit // self._width]
        program, start = step * (self._past_steps + 4), len(step) * self._past_steps
        at = start + (len(step) - 1 if "world" in self.fault else 20)
        if "mismatch" in self.fault:
            program[at] = program[at]._replace(size=4097)
        elif self.fault == "deadlock":
            at = start + len(step) - 2
            program[at : at + 2] = program[at + 1], program[at]
        return list(_numbered(program)), None if FAULTS[self.fault] in ("mismatch", "deadlock") else at

    def _stops(self, rank, at):
        if "half" in self.fault:
            return rank in self._faulty and self._program(rank)[at][0].site == 302
        return rank in self._faulty and at == self._stops_at

    def _time_one_pipeline(self):
        """By stage, when each call is entered and when it finishes."""
        times, waiting, ready = [[] for _ in self._steps], defaultdict(dict), list(range(self.stages))
        while ready:
            stage = ready.pop()
            if len(times[stage]) == len(self._programs[stage]):
                continue
            call, seq = self._programs[stage][len(times[stage])]
            key, size = self._meeting(stage * self._width, call, seq)
            waiting[key][stage] = (times[stage][-1][1] if times[stage] else _START_NS) + _CALL_NS
            if len(waiting[key]) == (size if call.towards else self.stages if call.group == WORLD else 1):
                entered = waiting.pop(key)
                for member, entered_ns in entered.items():
                    times[member].append((entered_ns, max(entered.values()) + _CALL_NS // 4))
                ready += entered
        return times

    def _meeting(self, rank, call, seq):
        """What the ranks that must meet have in common, and how many they are."""
        if call.towards:
            peer = rank + call.towards * self._width
            return ((rank, peer) if call.name == "send" else (peer, rank), seq), 2
        place = {WORLD: 0, TENSOR: rank // TP, DATA: (rank // self._width, rank % TP)}[call.group]
        return (call.group, place, seq, call.name, call.size), {WORLD: self.ranks, TENSOR: TP, DATA: self.replicas}[
            call.group
        ]

    def _program(self, rank):
        deviates = rank in self._faulty and self._stops_at is None
        return self._own_program if deviates else self._programs[rank // self._width]

    @functools.cached_property
    def _stuck_at(self):
        """Plays the last step."""
        at = [len(self._steps[rank // self._width]) * self._past_steps for rank in range(self.ranks)]
        waiting, ready = defaultdict(list), list(range(self.ranks))
        while ready:
            rank = ready.pop()
            if self._stops(rank, at[rank]):
                continue
            key, size = self._meeting(rank, *self._program(rank)[at[rank]])
            waiting[key].append(rank)
            if len(waiting[key]) == size:
                for member in waiting.pop(key):
                    at[member] += 1
                    ready.append(member)
        return at

    @functools.lru_cache(64)  # noqa: B019
    def _history(self, stage, skew_ns):
        """Shared by the ranks of a stage whose clocks agree, but for their sends and receives."""
        timed = zip(self._programs[stage], self._times[stage], strict=True)
        operations = [_operation(*numbered, entered + skew_ns, done + skew_ns) for numbered, (entered, done) in timed]
        return operations, [at for at, (call, _) in enumerate(self._programs[stage]) if call.towards]

    @functools.cache  # noqa: B019
    def _members(self, group, first):
        step, count = {WORLD: (1, self.ranks), TENSOR: (1, TP), DATA: (TP, self.replicas)}[group]
        return tuple(range(first, first + step * count, step))

    def _operations(self, rank, skew_ns, chance):
        stage, at, program = rank // self._width, self._stuck_at[rank], self._program(rank)
        history, links = self._history(stage, skew_ns)
        has_left = self._stops(rank, at) and "transport" not in self.fault
        end = at if has_left else at + 1 + chance.randint(0, _RUN_AHEAD) * self.on_device
        operations, entered_ns = history[:at], self._times[stage][at][0] + skew_ns - chance.getrandbits(18)
        operations[-_JITTERED:] = [_jittered(operation, chance) for operation in operations[-_JITTERED:]]
        for ahead, (call, seq) in enumerate(program[at:end]):
            operation = _operation(call, seq, entered_ns + 20_000 * ahead, 0)
            operation.state, operation.awaited = ("issued", True) if self.on_device else ("blocked", False)
            operation.queued, operation.timeout_s = bool(ahead), float(_TIMEOUT_S) * self.on_device
            operation.started_ns = entered_ns if self.on_device and not ahead else 0
            operations.append(operation)
        for place in (place for place in links if place < end):
            operations[place] = replace(operations[place], peer=rank + program[place][0].towards * self._width)
        return operations[-self.journal :], not has_left

    def _rank(self, rank, host, skew_ns, observed_ns, chance):
        pid, started_ns = 4000 + rank % RANKS_A_NODE, _START_NS + skew_ns - 100 * _SECOND
        process = Process(pid, observed_ns, host, 3999, "rank", rank=rank, world_size=self.ranks)
        process.started_ns, process.heartbeat_ns = started_ns, observed_ns
        process.operations, waits = self._operations(rank, skew_ns, chance)
        latest = {(op.group, op.name if op.peer is not None else "", op.peer): op for op in process.operations[-500:]}
        firsts = {WORLD: 0, TENSOR: rank - rank % TP, DATA: rank - rank % self._width + rank % TP}
        for group, label in ((WORLD, "default_pg"), (TENSOR, "tp"), (DATA, "dp")):
            view = Group(group, f"{label}{firsts[group]}", self._members(group, firsts[group]), label)
            view.backend, view.on_device = "nccl" if self.on_device else "gloo", self.on_device
            view.issued = latest[group, "", None].seq
            view.digest_stride = 1 << (view.issued // 64).bit_length()
            view.digest = tuple(zlib.crc32(bytes([group, at])) for at in range(view.issued // view.digest_stride))
            process.groups.append(view)
        process.links = [Link(WORLD, name, peer, 0, op.seq) for (_, name, peer), op in latest.items() if name]
        process.sites = {call.site: _path(call.site) for call in self._steps[rank // self._width]}
        process.setup_calls = self._setup_calls(started_ns)
        process.history = self._counters(started_ns)
        frames = _path(process.operations[-1].site) if waits else (Frame("/app/data.py", 7, "next_batch"), *_CALLERS)
        process.stacks = [Stack(_THREAD, frames, "MainThread", pid, is_main=True)]
        process.stacks += [Stack(_THREAD + n, _PARKED, f"Thread-{n}", 10 * pid + n) for n in (1, 2)]
        process.threads = [Thread(pid, "python", "S", "futex_wait")]
        process.threads += [Thread(10 * pid + n, f"{_THREADS[n % 5]}", "S", "futex_wait") for n in range(1, 32)]
        process.command = ["python", "/app/train.py", "--config", "/app/configs/large.yaml"]
        process.versions = {"python": "3.11.7", "torch": "2.13.0", "nccl": "2.28.9"}
        process.environment = {f"NCCL_SETTING_{number}": "1" for number in range(20)} | {"RANK": str(rank)}
        if self.on_device:
            process.gpus, process.streams = [f"GPU-{rank:032x}"], [self._stream(process)]
        self._add_fate(process, chance)
        return process

    @functools.cache  # noqa: B019
    def _setup_calls(self, started_ns):
        """Every rank takes part in the making of every group."""
        groups = (self._members(TENSOR, TP * at % self.ranks) for at in range(layout.SETUP.slots // 2))
        return [
            SetupCall("new_group", "finished", started_ns + at, started_ns + at + 1, members=members, counter=at)
            for at, members in enumerate(groups, 1)
        ]

    @functools.cache  # noqa: B019
    def _counters(self, started_ns):
        times = (started_ns + at * 10**8 for at in range(layout.SAMPLES.slots))
        return [Counters(at_ns, operations=10 * at, operated_ns=at_ns) for at, at_ns in enumerate(times)]

    def __hash__(self):
        return id(self)

    @staticmethod
    def _stream(process):
        stream = Stream(0, 0, 2 * len(process.operations), 2 * len(process.operations), checked_ns=process.observed_ns)
        if first := next((op for op in process.operations[-_RUN_AHEAD - 1 :] if op.started_ns), None):
            stream.passed -= 2 * sum(op.queued for op in process.operations[-_RUN_AHEAD:]) + 1
            stream.stands_before = CudaEvent("after", first.entered_ns, first.entered_ns)
        return stream

    def _add_fate(self, process, chance):
        at_ns, is_faulty = process.operations[-1].last_event_ns + _CALL_NS, process.rank in self._faulty
        if is_faulty and self.fault == "frozen":
            process.stopped_by, process.heartbeat_ns = "a signal", at_ns
        elif is_faulty and self.fault in ("exited", "all dead"):
            _end(process, Ending(at_ns, signal="SIGKILL"))
        elif self.fault == "all dead":
            at_ns = process.observed_ns - int(chance.uniform(18, 20) * _SECOND)
            has_raised = chance.random() < 1 / 3
            _end(process, Ending(at_ns, 1) if has_raised else Ending(at_ns, signal="SIGTERM"))
            process.exceptions = [RaisedError(1, "uncaught", "DistBackendError", "NCCL error", at_ns)] * has_raised

    def part(self, node):
        host, skew_ns, chance = f"gpu-{node:04}", _SKEWS_NS[node % len(_SKEWS_NS)], random.Random(f"{self.seed} {node}")
        last_step_ns = self._times[0][len(self._steps[0]) * self._past_steps][0] + skew_ns
        after_s = (_TIMEOUT_S + self.watchdog_s if self.watchdog_s else 32) + chance.uniform(0, 0.5)
        observed_ns, numbers = last_step_ns + int(after_s * _SECOND), range(node * TP, (node + 1) * TP)
        ranks = [self._rank(number, host, skew_ns, observed_ns, chance) for number in numbers]
        if self.watchdog_s:
            _time_out(ranks, chance)
        workers = [
            Process(2 * rank.pid + n, observed_ns, host, rank.pid, "loader worker", stacks=[Stack(1, _PARKED)])
            for rank in ranks
            for n in (0, 1)
        ]
        gpus = [
            Gpu(uuid, at, "H100", f"0000:{at:02x}:00", None, "", 100, 0, 70 << 30, 80 << 30, 120, 700, (), 1, 0, 0)
            for at, rank in enumerate(ranks)
            for uuid in rank.gpus
        ]
        ports = [Port(f"mlx5_{at}:1", "ACTIVE", was_used=True) for at in range(8)]
        frames = {frame for path in ranks[0].sites.values() for frame in path if frame.file.startswith("/app")}
        sources = defaultdict(dict)
        for frame in sorted(frames, key=repr):
            sources[frame.file][frame.line] = SourceLine("hidden = self.layer(hidden)")
        return Snapshot(
            [*ranks, Process(3999, observed_ns, host, 1, "launcher", command=["torchrun", "/app/train.py"]), *workers],
            Thresholds(15, chosen_by_user=True),
            "train",
            sources=dict(sources),
            host={"name": host, "system": "Linux 6.8.0 x86_64", "cores": "192"},
            hardware=[Hardware(host, observed_ns, "580.65.06", gpus, ports=ports)],
            launch=Launch("large", "1"),
        )

    def parts(self):
        return map(self.part, range(self.ranks // RANKS_A_NODE))
