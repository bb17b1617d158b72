"""Makes one snapshot of the parts that the nodes of one launch collected."""

from collections.abc import Sequence

from msgspec import structs

from hangdoctor.model.snapshot import Snapshot


def merge(parts: Sequence[Snapshot]) -> Snapshot:
    processes = [process for part in parts for process in part.processes]
    return structs.replace(
        parts[0],
        processes=sorted(processes, key=lambda process: (process.role != "rank", process.rank or 0)),
        sources={file: lines for part in parts for file, lines in part.sources.items()},
        gaps=[gap for part in parts for gap in part.gaps],
        hardware=[hardware for part in parts for hardware in part.hardware],
        silences=[silence for part in parts for silence in part.silences],
    )
