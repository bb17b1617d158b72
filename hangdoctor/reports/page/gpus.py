"""The GPUs as rows of bars. A snapshot has one reading of each, so there is no curve to draw."""

from statistics import median
from typing import NamedTuple

from hangdoctor.model.blame import Blame
from hangdoctor.model.diagnosis import Diagnosis
from hangdoctor.model.hardware import Gpu, Hardware
from hangdoctor.model.snapshot import Process, Snapshot
from hangdoctor.reports.hardware_words import gpu_troubles, users_by_gpu
from hangdoctor.reports.wording import name_processes

MEASURES = ("Busy", "Memory busy", "Memory used", "Power")
_MAX_ROWS = 12


class GpuRow(NamedTuple):
    title: str
    users: str
    is_culprit: bool
    percents: list[float | None]
    state: str
    troubles: str


class _Seen(NamedTuple):
    host: Hardware
    gpu: Gpu
    users: list[Process]


def _percents(gpu: Gpu) -> list[float | None]:
    shares = ((gpu.used_bytes, gpu.total_bytes), (gpu.power_w, gpu.power_limit_w))
    of_limits = [100 * part / whole if part is not None and whole else None for part, whole in shares]
    return [gpu.busy_percent, gpu.memory_busy_percent, *of_limits]


def _row(alike: list[_Seen], is_culprit: bool, troubles: str) -> GpuRow:
    host, gpu, _ = alike[0]
    title = f"{gpu.title} of {host.host}" if len(alike) == 1 else f"{len(alike):,} GPUs, median"
    columns = zip(*(_percents(seen.gpu) for seen in alike), strict=True)
    known = ([percent for percent in column if percent is not None] for column in columns)
    users = name_processes([process for seen in alike for process in seen.users])
    state = _activity(gpu) if len(alike) > 1 else gpu.state
    return GpuRow(title, users, is_culprit, [median(found) if found else None for found in known], state, troubles)


def _activity(gpu: Gpu) -> str:
    return "busy" if gpu.busy_percent and not gpu.is_spinning and not gpu.failure else gpu.state


def gpu_rows(snapshot: Snapshot, diagnosis: Diagnosis) -> tuple[list[GpuRow], int]:
    """Those of culprits first, then those in trouble. Also returns how many GPUs had no room."""
    blame, users = Blame(diagnosis.findings), users_by_gpu(snapshot)
    listed = [_Seen(host, gpu, users.get(gpu.uuid, [])) for host in snapshot.hardware for gpu in host.gpus]
    groups: dict[tuple[bool, str, object], list[_Seen]] = {}
    for index, seen in enumerate(listed):
        is_culprit = any(process in blame for process in seen.users)
        troubles = "; ".join(gpu_troubles(seen.host, seen.gpu))
        stands_alone = len(listed) <= _MAX_ROWS or seen.gpu.failure or seen.gpu.xids
        kind = index if stands_alone else (_activity(seen.gpu), bool(seen.users))
        groups.setdefault((is_culprit, troubles, kind), []).append(seen)
    ordered = sorted(groups.items(), key=lambda item: (not item[0][0], not item[1][0].gpu.failure, not item[0][1]))
    rows = [_row(alike, is_culprit, troubles) for (is_culprit, troubles, _), alike in ordered[:_MAX_ROWS]]
    return rows, sum(len(alike) for _, alike in ordered[_MAX_ROWS:])
