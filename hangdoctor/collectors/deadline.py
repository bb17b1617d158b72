"""Runs collectors side by side, and gives up on those that take too long."""

import threading
import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

from hangdoctor.journal.places import log_internal_error

_OUR_MISTAKES = (TypeError, AttributeError, LookupError, NameError, AssertionError, ArithmeticError)

Key = TypeVar("Key", bound=Hashable)
Result = TypeVar("Result")


class Unavailable(Exception):
    """A collector's way to say why it has nothing."""


def gather(tasks: Mapping[Key, Callable[[], Result]], seconds: float) -> dict[Key, Result | Unavailable]:
    """Daemon threads, because a read from a dead file server never returns, and must not hold up exit."""
    results: dict[Key, Result | Unavailable] = {}

    def run(key: Key) -> None:
        try:
            results[key] = tasks[key]()
        except Unavailable as error:
            results[key] = error
        except Exception as error:
            if isinstance(error, _OUR_MISTAKES):
                log_internal_error(error)
            results[key] = Unavailable(f"{type(error).__name__}: {error}")

    threads = [threading.Thread(target=run, args=(key,), daemon=True) for key in tasks]
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return {key: results.get(key, Unavailable(f"no result within {seconds:g} s")) for key in tasks}


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
