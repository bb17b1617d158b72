"""Xid lines and nvidia-smi. Neither tells which rank used a GPU, or how its time relates to the job's."""

import re
from collections.abc import Iterator

from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis import xids
from hangdoctor.analysis.from_logs.names import at_most
from hangdoctor.model.diagnosis import Finding
from hangdoctor.model.hardware import Gpu
from hangdoctor.model.logs import GpuReading, Logs, XidSeries
from hangdoctor.model.ranges import fold

_NAME = re.compile(r"name=([^,<]{1,40}),")
_ROW_REMAPPED = 63
_MAX_SHOWN = 4


def _is_fault(series: XidSeries) -> bool:
    if series.of_switch:
        return series.xid.text.startswith("Fatal")
    return xids.meaning(series.xid) is not None


def _report(series: XidSeries) -> str:
    if series.of_switch:
        return f"the NVSwitch at {series.bus} reported SXid {series.xid.code}"
    meaning = xids.meaning(series.xid)
    return f"the GPU at {series.bus} reported Xid {series.xid.code}" + (f" ({meaning.words})" if meaning else "")


def _describe(series: XidSeries) -> str:
    meaning = None if series.of_switch else xids.meaning(series.xid)
    often = f" {series.count:,} times" if series.count > 1 else ""
    apart = f", on average {series.span_s / (series.count - 1):.0f} s apart" if series.span_s else ""
    text = series.xid.text.rstrip(".")
    said = words.sentence(f"{_report(series)}{often}{apart}" + ("" if meaning else f': "{text}"'))
    if meaning and meaning.kind == "hardware" and (name := _NAME.search(series.xid.text)):
        return f"{said} The process that it names, {name[1]}, was using the driver then, and need not be the cause."
    if series.xid.code == _ROW_REMAPPED and not series.of_switch:
        return f"{said} That calls for a reset, but stops nothing and is no evidence of a hang."
    return said


def _may_spin(gpu: Gpu) -> bool:
    """The table has no figure for memory activity."""
    return gpu.is_busy_at_low_power if gpu.memory_busy_percent is None else gpu.is_spinning


def _name(gpus: list[Gpu]) -> str:
    indices = {gpu.index for gpu in gpus if gpu.index is not None}
    if len(gpus) == 1 or len(indices) < len(gpus):
        return gpus[0].title if len(gpus) == 1 else f"{len(gpus)} GPUs"
    return f"GPUs {fold(indices)}"


def _span(values: list[int | None]) -> str:
    known = [value for value in values if value is not None]
    return f"{min(known)}-{max(known)}" if min(known) < max(known) else str(known[0])


def _health(reading: GpuReading) -> str:
    gpu, facts = reading.gpu, []
    if gpu.failure:
        facts.append(f"it is {gpu.state}")
    if reading.corrected_errors or gpu.ecc_errors:
        corrected = "" if reading.corrected_errors is None else f"{reading.corrected_errors:,} corrected and "
        uncorrectable = "no count of" if gpu.ecc_errors is None else f"{gpu.ecc_errors:,}"
        facts.append(f"{corrected}{uncorrectable} uncorrectable memory errors")
    if gpu.remapping:
        facts.append("a row remapping is pending" if gpu.remapping == "pending" else "a row remapping has failed")
    return f"nvidia-smi says of {gpu.title}: {'; '.join(facts)}." if facts else ""


def observe(logs: Logs) -> Iterator[str]:
    yield from at_most(_MAX_SHOWN, map(_describe, sorted(logs.xids, key=lambda s: not _is_fault(s))), "Xid")
    yield from at_most(_MAX_SHOWN, filter(None, map(_health, logs.gpus)), "GPU with errors")
    gpus = [reading.gpu for reading in logs.gpus]
    if spinning := [gpu for gpu in gpus if _may_spin(gpu)]:
        busy, power = _span([gpu.busy_percent for gpu in spinning]), _span([gpu.power_w for gpu in spinning])
        yield (
            f"nvidia-smi shows {_name(spinning)} {busy}% busy at {power} W of "
            f"{_span([gpu.power_limit_w for gpu in spinning])} W, as when kernels spin while they wait. "
            "That names no culprit, and does not prove that the kernels are NCCL's."
        )
        if idle := [gpu for gpu in gpus if gpu.busy_percent == 0]:
            yield f"It shows {_name(idle)} idle: unused, or used by a rank that the others wait for."
    elif read := [gpu for gpu in gpus if gpu.busy_percent is not None]:
        yield f"nvidia-smi shows {_name(read)} {_span([gpu.busy_percent for gpu in read])}% busy."


def find(logs: Logs) -> Finding | None:
    faults = [series for series in logs.xids if _is_fault(series)]
    failed = [reading.gpu for reading in logs.gpus if reading.gpu.failure]
    if not faults and not failed:
        return None
    meaning = xids.meaning(faults[0].xid) if faults else None
    advice = "Save the output of `nvidia-bug-report.sh`, take that device out of use, and reset it or reboot the host."
    if meaning and meaning.kind == "application":
        advice = "That is usually a bug in a kernel: rerun with CUDA_LAUNCH_BLOCKING=1, or under compute-sanitizer."
    return Finding(
        kind="device",
        confidence="possible",
        culprits=[],
        headline=_report(faults[0]) if faults else f"{failed[0].title} is {failed[0].state}",
        evidence=["Nothing here ties that device to a rank, or that moment to the job."],
        advice=[advice],
    )
