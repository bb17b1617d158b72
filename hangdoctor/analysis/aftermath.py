"""How a job ended after its hang had been diagnosed."""

from collections.abc import Iterator

from hangdoctor.analysis import vocabulary as words
from hangdoctor.model.snapshot import Snapshot


def aftermath(snapshot: Snapshot) -> Iterator[str]:
    by_host = {node.host: node.later_endings for node in snapshot.nodes}
    ended = [(end, p) for p in snapshot.watched if (end := by_host.get(p.host, snapshot.later_endings).get(p.pid))]
    if not ended:
        return
    ending, first = min(ended, key=lambda pair: pair[0].at_ns)
    how = f"by {ending.signal}" if ending.signal else "" if ending.status is None else f"with status {ending.status}"
    is_watchdog = ending.signal == "SIGABRT" and any(operation.timeout_s for operation in first.operations)
    known_of_all = all(by_host.values())
    yield (
        f"The job ended {words.duration(max(0, ending.at_ns - first.observed_ns) / 1e9)} after this was seen. "
        f"The first {'to go' if known_of_all else 'known to have gone'} was {first.name} {how}".rstrip()
        + (", as torch's watchdog ends a rank that has waited too long" if is_watchdog else "")
        + ". That is no ground for blame."
    )
