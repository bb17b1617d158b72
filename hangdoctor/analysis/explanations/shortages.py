"""CPU, memory and space that a culprit lacks."""

from hangdoctor.analysis.explanations.subject import Explanation, Subject

_THROTTLED_SHARE = 0.5
_THRASHING_FAULTS_PER_S = 50


def _throttled(subject: Subject) -> Explanation | None:
    share = subject.process.pressure.throttled_share
    if share < _THROTTLED_SHARE:
        return None
    return Explanation(
        f"{subject.name} is in a cgroup whose CPU quota throttled it in {share:.0%} of the scheduler's periods.",
        "Raise the container's CPU limit, or lower OMP_NUM_THREADS and the number of loader workers.",
    )


def _swapping(subject: Subject) -> Explanation | None:
    pressure = subject.process.pressure
    if pressure.major_faults_per_s < _THRASHING_FAULTS_PER_S:
        return None
    source = f"swap, where it has {pressure.swapped_bytes >> 20} MiB," if pressure.swapped_bytes else "mapped files"
    return Explanation(
        f"{subject.name} waits for pages from {source} {pressure.major_faults_per_s:.0f} times a second.",
        "Give it more memory, or make it hold less.",
    )


def _no_space(subject: Subject) -> Explanation | None:
    full = subject.process.pressure.full_folders
    if not full:
        return None
    shm = " Docker's --shm-size enlarges /dev/shm, which NCCL and loader workers need." if "/dev/shm" in full else ""
    return Explanation(f"{subject.name} has no space left in {' and '.join(full)}.", f"Free some space there.{shm}")


RULES = (_throttled, _swapping, _no_space)
