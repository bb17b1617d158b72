"""What repeated hangs share, which tells a bad machine from a bug."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median

from msgspec import Struct

from hangdoctor.analysis.vocabulary import count
from hangdoctor.model.diagnosis import Diagnosis, Finding
from hangdoctor.model.ranges import name_ranks
from hangdoctor.model.snapshot import Process, Snapshot, last_facts

_UNUSUAL = 2


class Trait(Struct):
    name: str
    value: str
    """The commonest."""
    hangs: int


class Comparison(Struct, kw_only=True):
    schema: int = 1
    hangs: int
    traits: list[Trait]
    conclusions: list[str]


def _suspects(snapshot: Snapshot, finding: Finding) -> list[Process]:
    return [process for process in snapshot.watched if process.pid in finding.culprit_pids]


def _traits(snapshot: Snapshot, finding: Finding) -> Iterator[tuple[str, str]]:
    yield "kind", finding.kind
    if finding.culprits:
        yield "rank", name_ranks(finding.culprits)
    for place in finding.locations[:1]:
        yield "call site", f"{place.file.rpartition('/')[2]}:{place.line} in {place.function}"
    yield from (("operation", operation.name) for operation in finding.operations[:1])
    for process in _suspects(snapshot, finding):
        yield "host", process.host
        yield from (("phase", phase.name) for phase in process.phases[-1:])
        yield from ((f"noted {name}", str(fact)) for name, fact in last_facts(process.notes).items())


def _large_inputs(process: Process) -> Iterator[tuple[str, float, float]]:
    """Each noted size of the stuck step that is well above the usual, with both."""
    for name, fact in last_facts(process.notes).items():
        earlier = [value for note in process.notes if isinstance(value := note.facts.get(name), int | float)][:-1]
        is_counter = earlier == sorted(set(earlier))
        if isinstance(fact, int | float) and not is_counter and fact >= _UNUSUAL * median(earlier) > 0:
            yield name, fact, median(earlier)


def _conclusions(hangs: Sequence[tuple[Snapshot, Finding]], shared: dict[str, str]) -> Iterator[str]:
    large = [{name: sizes for process in _suspects(*hang) for name, *sizes in _large_inputs(process)} for hang in hangs]
    for name in (name for name in large[0] if all(name in found for found in large)):
        smallest, usual = min(found[name][0] for found in large), median(found[name][1] for found in large)
        yield f"Every stuck step had a large input: {name} was {smallest:,g} or more, and is mostly {usual:,g}."
    hosts = {process.host for snapshot, _ in hangs for process in snapshot.watched}
    if "host" in shared and len(hosts) > 1:
        yield f"Of {count(len(hosts), 'host')}, the culprit was always on {shared['host']}: suspect that machine."
    elif "call site" in shared and "host" in shared:
        yield "All hung at one line, and all ran on one host. Run it on another to tell a bug from a bad machine."
    elif "call site" in shared:
        yield "All hung at one line, and not on one host alone: suspect the code or its input."
    elif "host" in shared:
        yield "They hung at different lines, and all ran on one host. Run it on another to rule that host out."
    else:
        yield "They share neither a line nor a host, so they may have different causes."


def compare(diagnosed: Sequence[tuple[Snapshot, Diagnosis]]) -> Comparison:
    """Each must have a fault."""
    hangs = [(snapshot, diagnosis.findings[0]) for snapshot, diagnosis in diagnosed]
    seen: dict[str, Counter[str]] = {}
    for hang in hangs:
        for name, value in dict.fromkeys(_traits(*hang)):
            seen.setdefault(name, Counter())[value] += 1
    traits = [Trait(name, *values.most_common(1)[0]) for name, values in seen.items()]
    shared = {trait.name: trait.value for trait in traits if trait.hangs == len(hangs)}
    repeated = sorted((trait for trait in traits if trait.hangs > 1), key=lambda trait: -trait.hangs)
    return Comparison(hangs=len(hangs), traits=repeated, conclusions=list(_conclusions(hangs, shared)))
