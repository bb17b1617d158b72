"""Answers the coordinator with every thread's stack. Silence tells it that the GIL is held."""

import _thread
import faulthandler
import os
import signal
import threading
from types import BuiltinFunctionType

from hangdoctor.agent import _core, callback, guard, recorder_dump
from hangdoctor.agent.session import Session, encode
from hangdoctor.journal import layout, places

_LAST_ANSWER_S = 2.0

_alarm_signal = 0
_answering = _thread.allocate_lock()


def start(session: Session) -> None:
    global _alarm_signal
    alarm_file = places.create_private(places.beside(session.path, places.ALARM))
    _alarm_signal = _unused_signal()
    if _alarm_signal:
        faulthandler.register(_alarm_signal, alarm_file, all_threads=True)
    _core.start_pulse(_alarm_signal, alarm_file)
    # Not a threading.Thread, which the job would see. Under gevent it would be a greenlet, and block.
    if isinstance(_thread.start_new_thread, BuiltinFunctionType):
        _thread.start_new_thread(_answer_for_ever, (session,))
        session.describe(answers=True, main_thread=threading.main_thread().ident)


def retire() -> None:
    """Python ends a thread that wants the GIL back during shutdown, and inside torch's C++ that aborts the job."""
    _answering.acquire(timeout=_LAST_ANSWER_S)


def forget() -> None:
    global _alarm_signal, _answering
    _answering = _thread.allocate_lock()
    if _alarm_signal and signal.getsignal(_alarm_signal) == signal.SIG_DFL:  # else the job has taken it
        faulthandler.unregister(_alarm_signal)
    _alarm_signal = 0


def _unused_signal() -> int:
    """Asks the kernel, which also knows the handlers that C libraries installed."""
    taken = 0
    with open("/proc/thread-self/status") as status:
        for line in status:
            if line.startswith(("SigCgt", "SigIgn", "SigBlk")):
                taken |= int(line.split()[1], 16)
    # Libraries help themselves from both ends of the range.
    candidates = range(signal.SIGRTMAX - 7, signal.SIGRTMIN + 8, -1)
    return next((number for number in candidates if not taken >> (number - 1) & 1), 0)


def _answer_for_ever(session: Session) -> None:
    question = 0
    while True:
        question, wanted = _core.wait_for_question(question)
        with _answering, guard.guarded():
            _answer(session, wanted)


def _answer(session: Session, wanted: int) -> None:
    from hangdoctor.agent import groups  # which needs this module to load

    groups.refresh_counters()
    session.describe()
    stacks = places.create_private(places.beside(session.path, places.STACKS))
    try:
        _core.dump_stacks(stacks)
    finally:
        os.close(stacks)
    # Not threading.enumerate(), whose lock a stuck thread may hold.
    threads = [
        {"ident": ident, "name": str(thread.name), "tid": thread.native_id}
        for ident, thread in list(vars(threading)["_active"].items())
    ]
    places.replace_private(places.beside(session.path, places.ANSWER), encode(threads).encode())
    if wanted & layout.WANT_TASKS:
        from hangdoctor.agent import tasks

        places.replace_private(places.beside(session.path, places.TASKS), encode(tasks.describe()).encode())
    if wanted & layout.WANT_DUMP:
        recorder_dump.write(session.path)
    callback.deliver(session.path)
