"""Turns a process into one that takes part in the job: full journal, heartbeat and coordinator."""

import contextlib
import os

from hangdoctor.agent import guard, identity, responder, session
from hangdoctor.journal import ownership, places


def open_journal() -> session.Session:
    if session.current is None:
        try:
            session.current = _open_in_job_folder()
        except FileNotFoundError:  # the last job's coordinator removed the folder just then
            session.current = _open_in_job_folder()
        os.environ[places.FOLDER_VARIABLE] = session.current.folder
    return session.current


def open_helper_journal() -> None:
    """In silence, or each of a data loader's workers would warn. One that takes part tries again."""
    with contextlib.suppress(OSError):
        open_journal()


def _open_in_job_folder() -> session.Session:
    if inherited := os.environ.get(places.FOLDER_VARIABLE):
        folder = places.make_inherited_folder(inherited)
        ownership.drop_spent_helpers(folder)
        return session.Session(folder)
    folder = places.make_job_folder(identity.shared_folder_name() or f"pid-{os.getpid()}")
    try:
        return session.Session(folder)
    except OSError:
        places.remove_job_folder(folder)
        raise


_failed_in: int | None = None


def take_part() -> bool:
    """Returns whether operations can be recorded."""
    global _failed_in
    if session.current is not None and session.current.tried_to_grow:
        return session.current.grown
    if _failed_in == os.getpid():
        return False
    _failed_in = os.getpid()
    with guard.guarded():
        current = open_journal()
        if current.grow():
            responder.start(current)
        current.ensure_coordinator()
    return session.current is not None and session.current.grown


def meet_at(rendezvous: str) -> None:
    """Ranks started by hand have only their rendezvous in common."""
    current = session.current
    if current is not None and rendezvous and current.is_alone():
        current.move_to(places.make_job_folder(identity.folder_name(None, rendezvous)))
        current.ensure_coordinator()
