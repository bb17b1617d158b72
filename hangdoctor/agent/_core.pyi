from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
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
def wait_for_question(answered: int, /) -> tuple[int, int]:
    """Blocks without the GIL. Returns the question's number and its WANT_ flags."""

def dump_stacks(fd: int, /) -> None:
    """Writes those of all other threads. Only one thread may call it."""

def peek(address: int, size: int, /) -> bytes:
    """Up to 255 bytes of this process's memory. Empty if they cannot be read."""

def know_tensors(kind: type, body_at: int, sizes_at: int, elements_at: int, /) -> None:
    """Where the Python object points to its TensorImpl, and where that has its sizes, and its numel and dtype."""

def know_options(kind: type, root_at: int, reduce_op_at: int, /) -> None:
    """Offsets into the C++ object, or -1."""

def post(board: int, text: str, /) -> int:
    """Returns the post's serial, or 0 if it does not fit."""

def intern(text: str, /) -> int: ...
def site() -> int:
    """Interns the current Python stack."""

def add_group(flags: int, created_ns: int, name: str, members: int, description: str, /) -> int:
    """Returns the group's slot, or -1 if every slot holds a live group."""

def close_group(slot: int, /) -> None: ...
def group_serial(slot: int, /) -> int: ...
def set_backend_counter(slot: int, counter: int, /) -> None: ...
def span(facts: bytes, /) -> AbstractContextManager[None]:
    """A phase. `facts` are the members of a JSON object, without its braces."""

def note(facts: dict[str, object], /) -> bool:
    """False, with nothing posted, unless every fact is plain and all of them fit."""

def progress(done: object, pending: object, /) -> bool:
    """False, with nothing counted, unless they are plain ints. `pending` may be None."""

def requests(
    arrived: int, finished: int, latency_ns: int, outputs: int, first_output_ns: int, oldest_ns: int, /
) -> None:
    """Adds to the totals. Only `oldest_ns` is set."""

def loop_lag(lag_ns: int, /) -> None: ...
def forget_pending() -> None: ...
def enter(
    slot: int, name: str, flags: int, peer: int, tag: int, tensor: object, caller: FrameType, /
) -> tuple[int, int, int] | None:
    """Opens an operation on a group that torch does not know. Returns what leave() needs."""

def leave(entered: tuple[int, int, int], failed: bool, work: object, /) -> None: ...
def wait(work: object, failed: bool | None, /) -> None:
    """With None a wait for the work begins, and otherwise it ends."""

def distrust_foreign() -> None:
    """Marks the positions in all such groups as not to be compared."""

def follow_cuda(torch_cuda: dict[str, Any], torch_bindings: dict[str, Any], /) -> None:
    """Takes the two modules' namespaces. Markers are recorded once torch has initialised CUDA."""

def mark_step() -> None: ...
def set_capture(on_captured: Callable[[int, int, int, int, int, int, int, int, bytes], None] | None, /) -> None:
    """Until it is given None, operations that are being captured go to this function and not on record."""

def count_captured(slot: int, steps: int, /) -> None:
    """The backend's counter took that many steps for operations that did not run."""

def begin_replay(graph: object, /) -> object: ...
def end_replay(begun: object, error: BaseException | None, /) -> None: ...
def set_method(owner: type, name: str, method: object, /) -> None: ...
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
    after: Callable[..., object] | None,
    wants_result: bool = ...,
    /,
) -> Any:
    """A stand-in that calls before(*args, **kwargs), the original, then after(before's result, error[, result])."""

def handled_filter(note: Callable[[Any, BaseException, int], bool], /) -> Callable[..., None]:
    """A callback for sys.monitoring's EXCEPTION_HANDLED that passes only rare ones on."""
