"""Plays a TP/PP/DP job with one or two planted faults until nothing moves, and returns its snapshot."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass, replace

import msgspec

from hangdoctor.model.code import Frame, SourceLine, Stack
from hangdoctor.model.operations import Group, Link, Operation, Tensor
from hangdoctor.model.snapshot import Ending, Process, Snapshot, Thresholds
from hangdoctor.model.streams import CudaEvent, Stream

HALTS = ("absent", "exited", "frozen")
DEVICE_FAULTS = ("kernel", "hidden wait")
SLIPS = ("size", "operation", "skip", "extra", "swap")
START_NS, TICK_NS = 10**18, 10**6
IN_TORCH = Frame("/env/site-packages/torch/distributed/distributed_c10d.py", 1, "wait")
SOURCES = {"/app/train.py": {line: SourceLine("work()") for line in range(10, 100)}}


@dataclass(frozen=True)
class Call:
    name: str
    group: tuple[str, tuple[int, ...]]
    line: int
    size: int = 8
    peer: int | None = None
    is_lost: bool = False
    """The network never delivers it."""


@dataclass
class Plan:
    tp: int
    pp: int
    dp: int
    steps: int
    fault: str | None
    seed: int
    on_device: bool = False
    markers: bool = False
    ring: int = 10_000
    missing_share: float = 0.0
    second_fault: str | None = None
    separate_replicas: bool = False
    """Each replica has only its own groups, as in data-parallel serving."""
    run_ahead: int = 0
    """By how many operations every host is ahead of its device. By default each is ahead by another number."""
    in_every_replica: bool = False
    """The same rank of each replica has the first fault, at the same place."""


class Player:
    def __init__(self, rank, program, groups):
        self.rank, self.program, self.groups = rank, program, groups
        self.operations, self.counts = [], Counter()
        self.call = self.stops_at = None

    @property
    def is_at_fault(self):
        """For a halt or a lost operation: it has come to the place where that was planted."""
        return self.call.is_lost if self.call else len(self.operations) == len(self.program)

    def issue(self, now_ns):
        call = self.program[len(self.operations)]
        counter = (call.group, call.name, call.peer) if call.peer is not None else call.group
        self.counts[counter] += 1
        tensors = (Tensor("float32", (call.size,)),)
        operation = Operation(call.name, self.groups.index(call.group) + 1, self.counts[counter], "blocked", now_ns)
        operation.inputs, operation.peer, operation.site = tensors, call.peer, call.line
        operation.thread, operation.thread_name = 1, "MainThread"
        self.operations.append(operation)
        return call


def _players(plan, chance):
    places = list(itertools.product(range(plan.dp), range(plan.pp), range(plan.tp)))
    rank_at = dict(zip(places, chance.sample(range(len(places)), len(places)), strict=True))
    world = "default_pg", tuple(range(len(places)))
    layers, reports = chance.randint(1, 3), chance.random() < 0.5
    accumulation, evaluates_every = chance.choice([1, 1, 2, 4]), chance.choice([3, 5, 99])
    for (replica, stage, shard), rank in rank_at.items():
        tp = "tp", tuple(sorted(rank_at[replica, stage, other] for other in range(plan.tp)))
        dp = "dp", tuple(sorted(rank_at[other, stage, shard] for other in range(plan.dp)))
        before, after = rank_at.get((replica, stage - 1, shard)), rank_at.get((replica, stage + 1, shard))
        step = []
        for line, source, target in ((10, before, after), (20, after, before)):
            step += [Call("recv", world, line, peer=source)] * (source is not None)
            step += [Call("all_reduce", tp, line + 1), Call("all_reduce", tp, line + 2)] * layers * (plan.tp > 1)
            step += [Call("send", world, line + 3, peer=target)] * (target is not None)
        step *= accumulation
        step += [Call("all_reduce", dp, 30, size=64)] * (plan.dp > 1) + [Call("all_reduce", world, 31, 1)] * reports
        evaluation = [Call("all_reduce", tp, 11), Call("all_gather", dp, 35)]
        rounds = (step + evaluation * (number % evaluates_every == 0) for number in range(1, plan.steps + 1))
        program = [*itertools.chain(*rounds), Call("barrier", world, 40)]
        if plan.separate_replicas:
            program = [call for call in program if call.group is tp or call.peer is not None] + [
                Call("barrier", tp, 40)
            ]
        yield Player(rank, program, [world, tp, dp])


def _plant(fault, player, chance):
    program = player.program
    at = chance.randrange(len(program) - 1)
    call = program[at]
    if fault in HALTS:
        del program[at:]
    elif fault in DEVICE_FAULTS:
        player.stops_at = at
    elif fault == "transport":
        program[at] = replace(call, is_lost=True)
    elif fault == "size":
        program[at] = replace(call, size=call.size + 1)
    elif fault == "operation":
        program[at] = Call("all_gather", call.group, 50)
    elif fault == "skip":
        del program[at]
    elif fault == "extra":
        program.insert(at, replace(call, line=51))
    elif fault == "swap":
        program[at : at + 2] = program[at + 1], call


def _partners(player, players):
    """Everyone whose present operation can finish together with this player's."""
    call, seq = player.call, player.operations[-1].seq
    wanted, others = (call.name, call.group, call.size, None), call.group[1]
    if call.peer is not None:
        wanted, others = ({"send": "recv", "recv": "send"}[call.name], call.group, call.size, player.rank), [call.peer]
    for other in map(players.get, others):
        theirs = other.call and (other.call.name, other.call.group, other.call.size, other.call.peer)
        if theirs != wanted or other.operations[-1].seq != seq or call.is_lost or other.call.is_lost:
            return set()
    return {player, *map(players.get, others)}


def _play(players, chance, ticks):
    now_ns, moved = START_NS, True
    while moved and now_ns < START_NS + ticks * TICK_NS:
        moved = False
        for player in chance.sample(list(players.values()), len(players)):
            now_ns += TICK_NS
            if player.call is None and len(player.operations) not in (len(player.program), player.stops_at):
                player.call, moved = player.issue(now_ns), True
            for member in _partners(player, players) if player.call else ():
                member.call, moved = None, True
                member.operations[-1].state, member.operations[-1].finished_ns = "finished", now_ns
    return now_ns


def _run_ahead(player, now_ns, chance, count):
    """A device's host goes on enqueueing behind the operation or the kernel that is stuck."""
    least = player.call is None
    for ahead in range(min(count or chance.randint(least, 40), len(player.program) - len(player.operations))):
        player.issue(now_ns + ahead + 1)
    for operation in player.operations:
        if operation.state == "blocked":
            operation.state, operation.awaited = "issued", True


def _stream(player, observed_ns):
    """What markers around each operation would show."""
    waiting = [op for op in player.operations if op.state != "finished"]
    stream = Stream(0, 0, 2 * len(player.operations), 2 * (len(player.operations) - len(waiting)))
    for op in waiting:
        op.queued = not (op is waiting[0] and player.call)
        op.started_ns = 0 if op.queued else op.entered_ns
    if waiting:
        stream.checked_ns, at_ns = observed_ns, waiting[0].entered_ns
        stream.stands_before = CudaEvent("after" if player.call else "before", at_ns, at_ns)
    return stream


def _process(player, plan, observed_ns):
    process = Process(100 + player.rank, observed_ns, role="rank", rank=player.rank, started_ns=START_NS)
    process.world_size, process.heartbeat_ns = len(player.groups[0][1]), observed_ns
    process.groups = [
        Group(index, key[0], key[1], key[0], on_device=plan.on_device, issued=player.counts[key])
        for index, key in enumerate(player.groups, 1)
    ]
    process.links = [Link(1, key[1], key[2], 0, count) for key, count in player.counts.items() if len(key) == 3]
    process.streams = [_stream(player, observed_ns)] if plan.on_device and plan.markers else []
    oldest_kept = len(player.operations) - plan.ring
    process.operations = [op for at, op in enumerate(player.operations) if at >= oldest_kept or op.state != "finished"]
    process.sites = {op.site: (Frame("/app/train.py", op.site, "step"),) for op in process.operations}
    frames = (IN_TORCH,) * bool(player.call) + (Frame("/app/train.py", 99, "step"),)
    process.stacks = [Stack(1, frames, "MainThread", is_main=True)]
    return process


def simulate(plan):
    """Returns the snapshot, and the rank with the fault. A job with none is caught in mid-run."""
    snapshot, faults = simulate_faults(plan)
    return snapshot, next(iter(faults), None)


def simulate_faults(plan):
    """Returns the snapshot, and by rank each planted fault and whether the rank got as far as that."""
    chance = random.Random(plan.seed)
    players, faults = {player.rank: player for player in _players(plan, chance)}, {}
    for fault in filter(None, (plan.fault, plan.second_fault)):
        culprit = chance.choice(sorted(players.keys() - faults.keys()))
        if plan.in_every_replica and not faults:
            _, faulty = players[culprit].groups[2]
            for twin in faulty:
                _plant(fault, players[twin], random.Random(plan.seed))
            faults = dict.fromkeys(faulty, fault)
        else:
            faults[culprit] = fault
            _plant(fault, players[culprit], chance)
    if plan.fault == "hidden wait":  # another rank's kernel waits for the culprit, in a way that is not on record
        _plant(plan.fault, players[chance.choice(sorted(players.keys() - faults.keys()))], chance)
    now_ns = _play(players, chance, 10**9 if plan.fault else chance.randint(1, 40 * plan.steps * len(players)))
    processes, planted = [], {rank: (fault, players[rank].is_at_fault) for rank, fault in faults.items()}
    for rank, player in players.items():
        if plan.on_device and (player.call or len(player.operations) == player.stops_at):
            _run_ahead(player, now_ns, chance, plan.run_ahead)
        process = _process(player, plan, now_ns + (600 * 10**9 if plan.fault else TICK_NS))
        if faults.get(rank) == "exited":
            process.ending, process.heartbeat_ns = Ending(now_ns, signal="SIGSEGV"), now_ns
        elif faults.get(rank) == "frozen":
            process.stopped_by, process.heartbeat_ns = "a signal", now_ns
        if chance.random() >= plan.missing_share:
            processes.append(process)
    chance.shuffle(processes)
    return Snapshot(processes, Thresholds(120, chosen_by_user=True), sources=SOURCES), planted


def _skewed(value, by_ns, name=""):
    """Written apart from the product's own shift, which it is there to check."""
    if isinstance(value, dict):
        return {key: _skewed(child, by_ns, str(key)) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [_skewed(child, by_ns) for child in value]
    return value + by_ns if name.endswith("_ns") and value else value


def skewed(snapshot, by_ns):
    return msgspec.convert(_skewed(msgspec.to_builtins(snapshot), by_ns), Snapshot)


def split(snapshot, ranks_a_node, seed, skew_s=5 * 3600, hostname="node-{}"):
    """The parts that the job's nodes would collect, in random order. Each has its own clock, and pids repeat."""
    chance, nodes = random.Random(seed), {}
    for process in sorted(snapshot.processes, key=lambda process: process.rank):
        node, place = divmod(process.rank, ranks_a_node)
        nodes.setdefault(node, []).append(msgspec.structs.replace(process, pid=100 + place, host=hostname.format(node)))
    parts = [msgspec.structs.replace(snapshot, processes=processes) for processes in nodes.values()]
    parts = [skewed(part, chance.randint(-skew_s * 10**9, skew_s * 10**9)) for part in parts]
    return chance.sample(parts, len(parts))
