"""What the driver says of a member's own GPU."""

from collections.abc import Iterator

from hangdoctor.analysis import placement, xids
from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.explanations.subject import Explanation
from hangdoctor.analysis.job import Job, Rank
from hangdoctor.model.hardware import ECC_ERRORS, Gpu

_RESET = "Take that GPU out of use, save the output of `nvidia-bug-report.sh`, and reset it or reboot the host."
_DEBUG = (
    "That is usually a bug in the job's own kernels, and not the hardware's fault: "
    "rerun with CUDA_LAUNCH_BLOCKING=1, or under compute-sanitizer."
)
_ADVICE = {
    "hardware": _RESET,
    "contained": "Restart the job, and reset that GPU when it is free.",
    "application": _DEBUG,
}
_KINDS = {
    "hardware": "a hardware or driver fault",
    "contained": "a hardware fault",
    "application": "an application fault",
}


def _has_gpu_alone(job: Job, member: Rank, gpu: Gpu) -> bool:
    others = (gpu.process_count or 0) - (not member.has_ended)
    return others <= 0 and not placement.shares(job, member, gpu.uuid)


def _faults(job: Job, member: Rank, gpu: Gpu) -> Iterator[Explanation]:
    if not (gpu.failure or gpu.xids or gpu.rises):
        return
    subject = f"{words.capital(gpu.title)} ({gpu.bus or gpu.uuid}), which {member.name} uses,"
    if gpu.failure == "no answer":
        yield Explanation(f"{subject} does not answer the driver: {gpu.blocked_in} did not return.", _RESET)
    elif gpu.failure:
        yield Explanation(f"{subject} is {gpu.state}, says NVML.", _RESET)
    for xid in gpu.xids:
        meaning = xids.meaning(xid)
        if meaning is None or meaning.kind == "link" or not placement.is_timely(job, member, xid.at_ns):
            continue
        if meaning.kind == "hardware" or _has_gpu_alone(job, member, gpu):
            ago_s = max(0, member.process.observed_ns - xid.at_ns) / 1e9
            yield Explanation(
                f"{subject} had {_KINDS[meaning.kind]} {ago_s:.0f} s ago: Xid {xid.code}, {meaning.words}.",
                _ADVICE[meaning.kind],
            )
    for rise in gpu.rises:
        if rise.counter == ECC_ERRORS and placement.is_timely(job, member, rise.noticed_ns):
            yield Explanation(f"{subject} has had {words.count(rise.by, 'new uncorrectable ECC error')}.", _RESET)


def gpu_faults(job: Job, member: Rank) -> list[Explanation]:
    """Only hard evidence that its own GPU has failed, around or since the last time that it got work done."""
    return [fault for gpu in placement.own_gpus(job, member) for fault in _faults(job, member, gpu)]


def gpu_state(job: Job, member: Rank) -> str:
    """As in `GPU 3 is idle`. No state is a ground for blame: a GPU that spins is waiting."""
    return " and ".join(f"{gpu.title} is {gpu.state}" for gpu in placement.own_gpus(job, member) if gpu.state)
