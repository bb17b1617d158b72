"""Exceptions, signals and exits."""

from hangdoctor.analysis import habits
from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.explanations.subject import Explanation, Subject

_RARE_UP_TO = 2
_EARLY_END = "Look for an early return or sys.exit, or for uneven batch counts: it may have run out of data first."
_SIGNAL_ADVICE = {
    "SIGKILL": "SIGKILL mostly comes from the out-of-memory killer or a supervisor: check `dmesg` and memory limits.",
    "SIGSEGV": "Native code crashed. Rerun with PYTHONFAULTHANDLER=1 to see the Python line.",
    "SIGBUS": "SIGBUS mostly means that /dev/shm or a disk filled up under a mapped file.",
    "SIGABRT": "Native code aborted. Its message is at the end of the rank's stderr.",
}


def _uncaught(subject: Subject) -> Explanation | None:
    error = subject.rank.uncaught
    if error is None:
        return None
    if "Expected to have finished reduction" in error.message:
        return Explanation(
            f"{subject.name} has an unused parameter, so DDP never reduced all of its gradients, and raised "
            f"{error.type} in the next step.",
            "Pass find_unused_parameters=True to DistributedDataParallel, or use every parameter in every step.",
        )
    lingering = "" if subject.rank.has_ended else ", and its process has not exited since"
    return Explanation(f"{subject.name} raised {words.error_words(error)}{lingering}.", f"Fix the {error.type}.")


def _in_flight(subject: Subject) -> Explanation | None:
    last = next(reversed(subject.process.calls), None)
    error = habits.new_exception(subject.rank, last) if last else None
    if last is None or error is None or subject.rank.uncaught:
        return None
    return Explanation(
        f"{subject.name} raised {words.error_words(error)}, and called {last.name} while handling it.",
        f"Fix the {error.type}.",
    )


def _dead_thread(subject: Subject) -> Explanation | None:
    errors = [error for error in subject.process.exceptions if error.fate == "ended a thread"]
    if not errors:
        return None
    return Explanation(
        f'{subject.name} lost its thread "{errors[-1].thread_name}" to {words.error_words(errors[-1])}.',
        "Whatever waits for that thread waits for ever. Fix the error, and let a thread's death end the process.",
    )


def _swallowed(subject: Subject) -> Explanation | None:
    """The first since the last operation that is not part of every step. Later ones may only follow from it."""
    process = subject.process
    if not process.operations or subject.rank.uncaught:
        return None
    last = process.operations[-1]
    for error in process.handled:
        is_routine = error.count > _RARE_UP_TO and 2 * error.count > sum(
            op.site == last.site for op in process.operations
        )
        # `finally` and `with` count as handlers too, so one that went on to do more harm is known by its frames.
        is_told = any(error.frames[:1] == other.frames[:1] for other in process.exceptions)
        own_thread = error.thread_name == (last.thread_name or "MainThread")
        if error.at_ns > last.entered_ns and own_thread and not is_routine and not is_told:
            return Explanation(
                f"{subject.name} caught {words.error_words(error)} after its last operation.",
                f"If that {error.type} made it leave the step, let it end the job, or tell the other ranks of it.",
            )
    return None


def _ending(subject: Subject) -> Explanation | None:
    process, ending = subject.process, subject.process.ending
    if ending is None or subject.rank.uncaught:
        return None
    if ending.out_of_memory:
        return Explanation(
            f"{subject.name} (pid {process.pid}) was killed just as the kernel's out-of-memory killer struck "
            f"{ending.out_of_memory}.",
            "Raise the memory limit, or use less host memory: fewer loader workers, smaller prefetch queues.",
        )
    if ending.signal:
        advice = _SIGNAL_ADVICE.get(
            ending.signal, f"Find who sent {ending.signal}: the scheduler, a supervisor or the job."
        )
        return Explanation(f"{subject.name} (pid {process.pid}) was ended by {ending.signal}.", advice)
    if ending.status is None:
        why = ", as after SIGKILL or a crash" if process.started_ns else ""
        return Explanation(f"{subject.name} left no record of its end{why}.", "Check the launcher's log and `dmesg`.")
    if not process.started_ns:
        return Explanation(f"{subject.name} exited with status {ending.status}.", _EARLY_END)
    if not process.leaving_ns:
        return Explanation(
            f"{subject.name} left at once with status {ending.status}, by os._exit or from native code.",
            "Look for a signal handler or a watchdog that exits. "
            "Exit with a status other than 0, so that the launcher ends the job.",
        )
    return Explanation(
        f"{subject.name} came to the end of its program, or called sys.exit, with status {ending.status}.",
        _EARLY_END,
    )


def _left_early(subject: Subject) -> Explanation | None:
    process = subject.process
    if process.leaving_ns and not process.ending and not subject.rank.uncaught:
        return Explanation(f"{subject.name} has finished its program, and is still shutting down.", _EARLY_END)
    destroyed = [call for call in process.setup_calls[-1:] if call.name == "destroy_process_group" and call.whole_job]
    if destroyed and not destroyed[0].exception:
        return Explanation(
            f"{subject.name} called destroy_process_group{words.called_from(subject.rank, destroyed[0])}."
        )
    return None


RULES = (_uncaught, _in_flight, _swallowed, _dead_thread, _left_early)
EXIT_RULES = (*RULES, _ending)
