"""In a data-parallel server: which engine a fault is in, and what the other engines do."""

from collections.abc import Iterator

from hangdoctor.analysis.align.progress import progress_counters
from hangdoctor.analysis.align.replicas import Replicas
from hangdoctor.analysis.candidate import Candidate
from hangdoctor.analysis.detectors.engine_steps import StepNotBegun
from hangdoctor.analysis.detectors.stall import NoProgress
from hangdoctor.analysis.facts import Fact
from hangdoctor.analysis.graph.wait_graph import WaitGraph


class InDataParallelEngine(Fact, frozen=True):
    """The fault is in these data-parallel engines of the server."""

    engines: tuple[str, ...]


class OtherEngines(Fact, frozen=True):
    """The other data-parallel engines: those that step together with it and wait, work, or have no requests."""

    held_up: tuple[str, ...]
    working: tuple[str, ...]
    idle: tuple[str, ...]


def _ordered(replicas: set[str]) -> tuple[str, ...]:
    return tuple(sorted(replicas, key=lambda name: (len(name), name)))


def _replicas(graph: WaitGraph) -> Replicas:
    return Replicas(graph.job)


def explain_replicas(graph: WaitGraph, candidate: Candidate) -> Iterator[Fact]:
    job, replicas = graph.job, graph.computed_once(_replicas)
    at_fault = {replicas.of[m] for m in map(job.members.get, candidate.culprits) if m in replicas.of}
    symptoms = (fact for fact in (candidate.cause, *candidate.facts) if isinstance(fact, NoProgress | StepNotBegun))
    at_fault = at_fault or {fact.engine for fact in symptoms if fact.engine}
    if not at_fault or not candidate.holds_up_job:
        return
    counters = [counter for counter in progress_counters(job) if counter.replica not in (None, *at_fault)]
    working = {counter.replica or "" for counter in counters if counter.is_advancing}
    held_up = set().union(*map(replicas.in_step_with, at_fault)) - at_fault - working
    idle = {counter.replica or "" for counter in counters if counter.progress.pending == 0} - working - held_up
    yield InDataParallelEngine(_ordered(at_fault))
    if held_up or working or idle:
        yield OtherEngines(_ordered(held_up), _ordered(working), _ordered(idle))
