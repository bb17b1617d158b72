"""What a live suspect is doing or is blocked on."""

from collections.abc import Sequence

from hangdoctor.analysis.explain.children import ChildAt, WaitsForChild, WaitsForLoader
from hangdoctor.analysis.explain.interpreter import (
    CollectsGarbage,
    Compiling,
    EventLoopBlocked,
    HoldsGil,
    InLibraryCommunication,
    InNativeCall,
    LeftStep,
    StillRunning,
    WaitsForDevice,
)
from hangdoctor.analysis.explain.kernel import BlockedOnSocket, PipeEmpty, PipeFull, Uninterruptible
from hangdoctor.analysis.explain.locks import (
    ThreadsWaitForLocks,
    WaitsForBuildLock,
    WaitsForFileLock,
    WaitsForLock,
    WaitsForThread,
)
from hangdoctor.analysis.explain.shortages import CpuThrottled, NoSpaceLeft, WaitsForPages
from hangdoctor.analysis.explain.subject import OtherEnd
from hangdoctor.analysis.wording import phrases as say
from hangdoctor.analysis.wording.lines import Lines, advice, evidence, words

_AWAITED = {"thread": "another thread to end", "future": "a future", "event": "an event or a condition"}


def _other_end(end: OtherEnd) -> str:
    if end.is_self:
        return "the process itself"
    return f"pid {end.pid} (`{end.command}`)" if end.rank is None else f"rank {end.rank}"


def _other_ends(ends: Sequence[OtherEnd]) -> str:
    return " and ".join(map(_other_end, ends))


@words.register
def _(fact: CollectsGarbage) -> Lines:
    yield evidence(f"{say.name(fact.who)} is in Python's garbage collection, which stops all of its threads")
    yield advice(
        "call gc.freeze() after start-up, or switch automatic collection off and collect on all ranks at the same step"
    )


@words.register
def _(fact: HoldsGil) -> Lines:
    thread = f'thread "{fact.thread}",{say.at(fact.place)},'
    native = f" ({fact.native_frame})" if fact.native_frame else ""
    if not fact.thread:
        yield evidence(
            f"{say.name(fact.who)} is alive, but hangdoctor's thread in it did not get the GIL for a second: "
            "a long native call holds it, or many threads compete for it"
        )
    elif fact.is_confirmed:
        yield evidence(
            f"{say.name(fact.who)} is alive, but {thread} holds the GIL in native code{native}, so no other Python "
            "thread can run"
        )
    else:
        yield evidence(
            f"{say.name(fact.who)} is alive, but {thread} held the GIL in every sample, in a long native "
            f"call{native} or a tight loop"
        )
    yield advice("limit the time of that call, or move it to another process")


@words.register
def _(fact: EventLoopBlocked) -> Lines:
    yield evidence(
        f"{say.name(fact.who)} has a blocked event loop: the task{say.at(fact.place)} does not yield, so no other "
        "task runs"
    )
    yield advice("await an asynchronous version of that call, or move it to a thread with asyncio.to_thread")


@words.register
def _(fact: Compiling) -> Lines:
    yield evidence(f"{say.name(fact.who)} is compiling{f', with {fact.program} running' if fact.program else ''}")
    yield advice(
        "compile on all ranks at the same step, with the same shapes, or give it a timeout with hangdoctor.phase"
    )


@words.register
def _(fact: StillRunning) -> Lines:
    moved = f", and was at {fact.lines} different lines in {fact.samples} samples" if fact.lines > 1 else ""
    yield evidence(
        f"{say.name(fact.who)} is still running: it uses {fact.cpu_share:.0%} of a core{moved}. It may only be late, "
        "or be in a loop that does not end"
    )
    yield advice("if it has more work than its peers, balance the work or limit it")


@words.register
def _(fact: InNativeCall) -> Lines:
    kernel = f", asleep in the kernel's {fact.kernel_function}" if fact.kernel_function else ""
    yield evidence(f"{say.name(fact.who)} is in a native call{kernel}: {', under '.join(fact.frames)}")


@words.register
def _(fact: InLibraryCommunication) -> Lines:
    yield evidence(f"{say.name(fact.who)} is in communication through {fact.library}, so it may wait for another rank")


@words.register
def _(fact: WaitsForDevice) -> Lines:
    yield evidence(
        f"{say.name(fact.who)} waits there for its device: for a kernel, or for communication that is not recorded"
    )
    yield advice("rerun with CUDA_LAUNCH_BLOCKING=1, which stops the host at the kernel that does not finish")


@words.register
def _(fact: LeftStep) -> Lines:
    yield evidence(
        f"{say.name(fact.who)} left the step after {say.numbered(fact.call)} and waits for its next command or for "
        "input"
    )
    yield advice(
        "look for an exception that the worker loop swallowed, an early return, or a command that never reached it"
    )


@words.register
def _(fact: WaitsForLock) -> Lines:
    waits = f"{say.name(fact.who)} waits for a Python lock{say.at(fact.place)}"
    if fact.holder == "other_thread":
        yield evidence(waits)
        yield advice("look for the holder in the stacks of its other threads, unless this thread took the lock twice")
    elif fact.holder == "parent_at_fork":
        yield evidence(
            f"{waits}, and has no other thread to release it. It was forked, so its parent held the lock at the "
            "fork, unless it took the lock twice"
        )
        yield advice(
            "start it with spawn or forkserver, or create a new lock in os.register_at_fork(after_in_child=...)"
        )
    else:
        yield evidence(f"{waits}, and has no other thread to release it")
        yield advice("look for a lock that this thread takes twice, or that was not released after an exception")


@words.register
def _(fact: ThreadsWaitForLocks) -> Lines:
    other = f'its thread "{fact.other_thread}" for a lock{say.at(fact.other_place)}'
    yield evidence(f"{say.name(fact.who)} waits for a Python lock{say.at(fact.place)}, and {other}")
    yield advice("if each holds what the other wants, take the locks in the same order everywhere")


@words.register
def _(fact: WaitsForThread) -> Lines:
    yield evidence(f"{say.name(fact.who)} waits for {_AWAITED[fact.awaited]}{say.at(fact.place)}")


@words.register
def _(fact: WaitsForFileLock) -> Lines:
    if fact.in_kernel:
        held = f", which {_other_ends(fact.holders)} holds" if fact.holders else ""
        yield evidence(f"{say.name(fact.who)} waits for a file lock{f' on {fact.path}' if fact.path else ''}{held}")
        yield advice("find why the holder keeps it. On a shared file system the holder may be on another host")
    else:
        yield evidence(f"{say.name(fact.who)} waits for a file lock, through the filelock package")
        yield advice("`lslocks` shows who holds it. On a shared file system the holder may be on another host")


@words.register
def _(fact: WaitsForBuildLock) -> Lines:
    waits = f"{say.name(fact.who)} waits for the build lock of a torch extension"
    if fact.is_being_built:
        yield evidence(f"{waits}, which is being built")
    else:
        yield evidence(f"{waits}. No process of this job on this host is building, so the lock is probably stale")
        yield advice(
            "delete the file `lock` in the extension's build folder, under TORCH_EXTENSIONS_DIR or "
            "~/.cache/torch_extensions, unless another host is building there"
        )


@words.register
def _(fact: PipeFull) -> Lines:
    reader = _other_ends(fact.readers) or "a process that cannot be seen from here"
    yield evidence(
        f"{say.name(fact.who)} is blocked writing to a full "
        f"pipe{f', its {fact.descriptor}' if fact.descriptor else ''}. The reader, {reader}, has stopped reading"
    )
    yield advice("make the reader drain the pipe, or write to a file")


@words.register
def _(fact: PipeEmpty) -> Lines:
    yield evidence(f"{say.name(fact.who)} reads from a pipe that {_other_ends(fact.writers)} should write to")


@words.register
def _(fact: BlockedOnSocket) -> Lines:
    if fact.address:
        peer = f", whose other end is {_other_ends(fact.peers)}" if fact.peers else ""
        yield evidence(f"{say.name(fact.who)} is blocked on a socket to {fact.address}{peer}")
        yield advice("check that peer, and give the connection a timeout")
    else:
        yield evidence(f"{say.name(fact.who)} is blocked on a socket{f' ({fact.detail})' if fact.detail else ''}")


@words.register
def _(fact: Uninterruptible) -> Lines:
    inside = f", in the kernel's {fact.kernel_function}" if fact.kernel_function else ""
    yield evidence(
        f"{say.name(fact.who)} is in uninterruptible {f'I/O on {fact.path}' if fact.path else 'sleep'}{inside}"
    )
    yield advice("check the server of that file system, or the driver, and look for hung tasks in `dmesg`")


@words.register
def _(fact: WaitsForLoader) -> Lines:
    yield evidence(f"{say.name(fact.who)} waits for its DataLoader to produce a batch")
    yield advice("give the dataset's reads a timeout, and pass timeout= to the DataLoader")


@words.register
def _(fact: WaitsForChild) -> Lines:
    yield evidence(f"{say.name(fact.who)} waits for a child process")
    if fact.is_python:
        yield advice("give the wait for the child a timeout")


@words.register
def _(fact: ChildAt) -> Lines:
    if fact.place:
        yield evidence(f"{say.name(fact.who)} is{say.at(fact.place)}")
    else:
        yield evidence(
            f"{say.name(fact.who)}{f', `{fact.command}`,' if fact.command else ''} is "
            f"{'running' if fact.is_running else 'asleep'}"
        )


@words.register
def _(fact: CpuThrottled) -> Lines:
    yield evidence(
        f"{say.name(fact.who)} is in a cgroup whose CPU quota throttled it in {fact.share:.0%} of the scheduler's "
        "periods"
    )
    yield advice("raise the container's CPU limit, or lower OMP_NUM_THREADS and the number of loader workers")


@words.register
def _(fact: WaitsForPages) -> Lines:
    source = f"swap, where it has {fact.swapped_bytes >> 20} MiB," if fact.swapped_bytes else "mapped files"
    yield evidence(f"{say.name(fact.who)} waits for pages from {source} {fact.faults_per_s:.0f} times a second")
    yield advice("give it more memory, or make it use less")


@words.register
def _(fact: NoSpaceLeft) -> Lines:
    yield evidence(f"{say.name(fact.who)} has no space left in {' and '.join(fact.folders)}")
    yield advice("free some space there")
    if "/dev/shm" in fact.folders:
        yield advice("Docker's --shm-size enlarges /dev/shm, which NCCL and loader workers need")
