"""Takes launchers' prefixes off a line, and tells from them who wrote it."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from hangdoctor.model.logs import Writer

# With `--role rank --tee`, torchrun writes the same with a local rank, but then no space or log header follows.
_RANK = r"\[rank(?P<rank>\d{1,7})\]:(?: |$|(?=\[?[DVIWEF]\d{0,4} ))"
_PROCESS = r"\((?P<title>[^()]{0,100}?) ?pid=(?P<pid>\d{1,9})(?:, ip=(?P<ip>[\w.:]{1,45}))?\)(?: |$)"  # Ray, vLLM
_LABELS = (
    r"\[[A-Za-z_]{1,30}\d{1,4}\]:",  # torchrun --tee
    r"\d{1,6}:(?: |$)",  # srun --label
    r"\[pod/[^\]\s]{1,400}\](?: |$)",  # kubectl --prefix
    r"\[[\w@.-]{1,80},\d{1,7}\] ?<std(?:out|err)>:",  # mpirun --tag-output
    r"\[\d{1,7}\](?: |$)(?!NCCL)",  # mpiexec -prepend-rank
    r"[\w.-]{1,80}[-_]\d{1,4} {1,40}\|(?: |$)",  # docker compose
    r"(?=[a-z.-]{0,63}\d|localhost)[a-z0-9][a-z0-9.-]{0,80}:(?: |$)",  # DeepSpeed and pdsh
)
_DECORATIONS = (
    r"\d{4}-\d\d-\d\dT[\d:.]{8,18}(?:Z|[+-]\d\d:?\d\d)?(?: |$)(?:std(?:out|err) [FP] )?",
    r"(?:DEBUG|INFO|WARNING|ERROR|CRITICAL) \d\d-\d\d [\d:.]{8,12} \[?[\w./-]{1,100}:\d{1,6}\](?: |$)",  # vLLM
    r">(?: |$)",
)
_PREFIX = re.compile(rf" {{0,8}}(?:{_RANK}|{_PROCESS}|(?P<label>{'|'.join(_LABELS)})|{'|'.join(_DECORATIONS)})")
# A host's name with no digit looks like any word, so it counts only before another prefix.
_WORD_BEFORE_PREFIX = re.compile(r"(?P<label>[a-z][a-z.-]{0,62}:) (?= {0,8}[\[(])")
_INTERRUPTION = re.compile(r"(?<!\]:)(?=\[rank\d{1,7}\]:)")
_MAX_PREFIXES = 8


class Line(NamedTuple):
    writer: Writer
    text: str
    raw: str


def has_prefix(raw: str) -> bool:
    return bool(_PREFIX.match(raw) or _WORD_BEFORE_PREFIX.match(raw))


@lru_cache(maxsize=1 << 14)
def _writer(rank: str | None, pid: str | None, host: str | None, label: str) -> Writer:
    if rank is not None:
        return Writer(int(rank), int(pid or 0), host or "")
    return Writer(None, int(pid or 0), host or "", label.strip()[:200])


def _parse(raw: str) -> Line:
    rank = pid = host = None
    label, start = "", 0
    for _ in range(_MAX_PREFIXES):
        if found := _PREFIX.match(raw, start):
            rank = found["rank"] or rank
            if found["pid"]:  # the innermost is the process itself
                pid, host = found["pid"], found["ip"] or host
            label += f" {(found['label'] or found['title'] or '').rstrip(': |')}".rstrip()
        elif found := _WORD_BEFORE_PREFIX.match(raw, start):
            label += f" {found['label'][:-1]}"
        else:
            break
        start = found.end()
    return Line(_writer(rank, pid, host, label), raw[start:].rstrip(), raw)


def split_line(raw: str) -> Iterator[Line]:
    """Several, where a rank began to write before another's line or progress bar had ended."""
    line = _parse(raw)
    if "[rank" not in line.text:
        yield line
        return
    first, *others = _INTERRUPTION.split(line.text)
    yield Line(line.writer, first, first)
    yield from map(_parse, others)
