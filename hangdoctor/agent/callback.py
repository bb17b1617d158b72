"""Hands each diagnosis to the job's `on_diagnosis` function."""

import _thread
import contextlib
import json
import os
from collections.abc import Callable
from typing import Any

from hangdoctor.agent import guard
from hangdoctor.journal import places

function: Callable[[dict[str, Any]], object] | None = None


def deliver(journal_path: str) -> None:
    """On a thread of its own, so that a slow function does not look like a held GIL."""
    waiting, taken = places.beside(journal_path, places.DIAGNOSIS), places.beside(journal_path, places.DELIVERING)
    if function is None or not os.path.exists(waiting):
        return
    os.replace(waiting, taken)
    with open(taken, "rb") as file:
        _thread.start_new_thread(_call, (function, json.load(file), taken))


def _call(function: Callable[[dict[str, Any]], object], diagnosis: dict[str, Any], path: str) -> None:
    try:
        function(diagnosis)
    except Exception as error:
        guard.say(f"on_diagnosis raised {error!r}")
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)  # the coordinator waits for this before it ends the job
