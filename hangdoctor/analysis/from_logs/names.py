"""Words for the writers of log lines, of whom often only a pid or a prefix is known."""

from collections.abc import Iterable, Iterator, Sequence

from hangdoctor.analysis import vocabulary as words
from hangdoctor.model.code import Frame
from hangdoctor.model.diagnosis import Location
from hangdoctor.model.logs import Writer
from hangdoctor.model.ranges import name_ranks

COLLECT = (
    "To see the ranks that log nothing, start the job with `hangdoctor run -- COMMAND` next time, "
    "or run `hangdoctor attach PID` while it hangs."
)
_MAX_NAMED = 4
_MAX_PIDS = 8


def ranks_of(writers: Iterable[Writer]) -> list[int]:
    return sorted({writer.rank for writer in writers if writer.rank is not None})


def pids_of(writers: Iterable[Writer]) -> list[int]:
    return sorted({writer.pid for writer in writers if writer.pid})


def _unranked(writer: Writer) -> str:
    if writer.pid:
        return f"pid {writer.pid}" + (f" on {writer.host}" if writer.host else "")
    return f'a process labelled "{writer.label}"' if writer.label else "a process of unknown rank"


def name_writers(writers: Iterable[Writer]) -> str:
    distinct = dict.fromkeys(writers)
    others = list(dict.fromkeys(_unranked(writer) for writer in distinct if writer.rank is None))
    if 1 < len(distinct) <= _MAX_PIDS and all(w.pid and w.rank is None and not w.host for w in distinct):
        return f"pids {listed([str(writer.pid) for writer in distinct])}"
    names = [*([name_ranks(ranks)] if (ranks := ranks_of(distinct)) else []), *others[:_MAX_NAMED]]
    if others[_MAX_NAMED:]:
        names.append(f"{len(others) - _MAX_NAMED} more")
    return listed(names)


def listed(parts: Sequence[str]) -> str:
    return " and ".join([", ".join(parts[:-1]), parts[-1]] if len(parts) > 1 else parts)


def at_most(limit: int, sentences: Iterable[str], noun: str) -> Iterator[str]:
    every = list(sentences)
    yield from every[:limit]
    if every[limit:]:
        yield f"The logs have {words.count(len(every) - limit, f'more {noun}')}."


def location(writer: Writer, frame: Frame) -> Location:
    return Location(writer.rank, frame.file, frame.line, frame.function, writer.pid)
