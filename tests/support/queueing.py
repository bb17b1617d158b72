"""Plays a server under a given load, and returns the counters that its journal would hold."""

import random
from dataclasses import dataclass

import msgspec

from hangdoctor.model.progress import Counters, Progress
from hangdoctor.model.snapshot import Process, Snapshot

START_NS, TICK_S = 10**18, 0.05


@dataclass
class Request:
    arrived_s: float
    left: float
    first_s: float = 0.0


def serve(
    seconds, arrivals_per_s, tokens, slots, seed, *, clients=0, at_once=0, leaks=0.0, load_ends_s=1e9, step_s=None
):
    """Yields a snapshot every five seconds. Each step gives a token to every request that has a slot."""
    chance, now, due_s, step_ends_s = random.Random(seed), Counters(START_NS, pending=0, finished=0), 0.0, 0.0
    requests, history = [], []

    def admit(at_s):
        length = float("inf") if chance.random() < leaks else tokens(chance)
        requests.append(Request(at_s, length))

    for _ in range(at_once):
        admit(0.0)
    for tick in range(int(seconds / TICK_S)):
        at_s = tick * TICK_S
        now.at_ns = START_NS + int(at_s * 1e9)
        while arrivals_per_s and due_s <= at_s < load_ends_s:
            admit(at_s)
            due_s += chance.expovariate(arrivals_per_s)
        while len(requests) < clients:
            admit(at_s)
        if requests and at_s >= step_ends_s:
            step_ends_s = at_s + (step_s(at_s) if step_s else 0)
            now.steps, now.advanced_ns = now.steps + 1, now.at_ns
            for request in requests[:slots]:
                request.left, request.first_s = request.left - 1, request.first_s or at_s
                now.done, now.outputs, now.deliveries = now.done + 1, now.outputs + 1, now.deliveries + 1
                if request.left <= 0:
                    requests.remove(request)
                    now.finished, now.streamed = now.finished + 1, now.streamed + 1
                    now.latency_s = now.streamed_s = now.latency_s + at_s - request.arrived_s
                    now.first_output_s += request.first_s - request.arrived_s
        now.pending = len(requests)
        if tick % 10 == 0:
            history = [*history[-639:], msgspec.structs.replace(now)]
        if tick % 100 == 0:
            process = Process(7, now.at_ns, role="rank", rank=0, heartbeat_ns=now.at_ns, history=history)
            process.progress = Progress(now.done, now.at_ns, now.advanced_ns, now.pending, now.at_ns)
            yield Snapshot([process])
