"""The public annotation calls. Until the agent starts, they do nothing and import nothing."""

# Annotations are quoted, because even `from __future__ import annotations` would load a module.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager

    from hangdoctor.agent.annotations.annotator import Annotator

annotator: "Annotator | None" = None


class _Nothing:
    def __enter__(self) -> None:
        return None

    def __exit__(self, *error: object) -> None:
        return None


NOTHING = _Nothing()


def _no(*arguments: object) -> bool:
    return False


# The agent replaces these when it starts. The usual call then goes straight to the C core, and only one that the core
# declines goes to the annotator. Between two steps of a model the caches are cold, so that detour doubles the cost.
is_traced: "Callable[[], bool]" = _no
repeat_progress: "Callable[[object, object], bool]" = _no
plain_note: "Callable[[dict[str, object]], bool]" = _no
span: "Callable[[bytes], AbstractContextManager[None]]" = lambda facts: NOTHING  # noqa: E731
untimed_phases: dict[str, bytes] = {}


def progress(done: int = 1, *, pending: int | None = None) -> None:
    """Reports `done` units of useful work since the last call. `pending` is the number of unanswered requests."""
    if annotator is not None and not is_traced() and not repeat_progress(done, pending):
        annotator.progress(done, pending)


def phase(name: str, *, timeout: float | None = None) -> "AbstractContextManager[None]":
    """Names what the rank is doing. Other ranks may wait up to `timeout` seconds for it before a hang is reported."""
    if annotator is None:
        return NOTHING
    if timeout is None and type(name) is str and not is_traced() and name in untimed_phases:
        return span(untimed_phases[name])
    return annotator.phase(name, timeout)


def idle() -> "AbstractContextManager[None]":
    """Declares that the rank is waiting for work, so that the wait is not reported as a hang."""
    return NOTHING if annotator is None else annotator.idle()


def note(**facts: object) -> None:
    """Records small facts about this step: numbers, booleans and short strings."""
    if annotator is not None and not is_traced() and not plain_note(facts):
        annotator.note(facts)
