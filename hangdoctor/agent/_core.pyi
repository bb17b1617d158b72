from collections.abc import Callable
from typing import Any

def configure(
    resolve_group: Callable[[Any], tuple[int, int]],
    is_library: Callable[[str], bool],
    name_thread: Callable[[], str],
    note_exception: Callable[[BaseException], int],
    report_error: Callable[[Exception], None],
    /,
) -> None: ...
def open(fd: int, /) -> None:
    """Maps the journal, and reserves only the part that a helper process needs."""

def grow(fd: int, /) -> None:
    """Reserves the rest."""

def start_pulse(alarm_signal: int, stacks_fd: int, /) -> None: ...
def wait_for_question(answered: int, /) -> tuple[int, bool]:
    """Blocks without the GIL. Returns the question's number and whether it wants torch's dump."""

def post(board: int, text: str, /) -> int:
    """Returns the post's serial, or 0 if it does not fit."""

def intern(text: str, /) -> int: ...
def site() -> int:
    """Interns the current Python stack."""

def add_group(flags: int, created_ns: int, name: str, members: int, description: str, /) -> int:
    """Returns the group's slot, or -1 if every slot holds a live group."""

def close_group(slot: int, /) -> None: ...
def set_backend_counter(slot: int, counter: int, /) -> None: ...
def progress(done: int, pending: int, /) -> None: ...
def record_exit(status: int, /) -> None: ...
def mirror_is_live() -> bool: ...
def tap(
    original: object,
    owner: type,
    kind: str,
    name: str = ...,
    roles: bytes = ...,
    keyword_roles: dict[str, str] = ...,
    flags: int = ...,
    has_root: bool = ...,
    has_reduce_op: bool = ...,
    /,
) -> Any:
    """A stand-in for a method of ProcessGroup or Work."""

def hook(
    original: object,
    before: Callable[..., Any] | None,
    after: Callable[[Any, BaseException | None], object] | None,
    /,
) -> Any:
    """A stand-in that calls before(*args, **kwargs), the original, then after(before's result, error)."""

def handled_filter(note: Callable[[Any, BaseException, int], bool], /) -> Callable[..., None]:
    """A callback for sys.monitoring's EXCEPTION_HANDLED that passes only rare ones on."""
