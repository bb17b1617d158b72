from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

def configure(
    resolve_group: Callable[[Any], tuple[int, int]],
    kind_of_code: Callable[[str], int],
    name_thread: Callable[[], str],
    note_exception: Callable[[BaseException], int],
    report_error: Callable[[Exception, int], None],
    /,
) -> None: ...
def open(fd: int, /) -> None:
    """Maps the journal, and reserves only the part that a helper process needs."""

def grow(fd: int, /) -> None:
    """Reserves the rest."""

def start_heartbeat(dump_signal: int, stacks_fd: int, /) -> None: ...
def wait_for_request(answered: int, /) -> tuple[int, int]:
    """Blocks without the GIL. Returns the request's number and its WANT_ flags."""

def dump_stacks(fd: int, /) -> None:
    """Writes the stacks of all other threads. Only one thread may call it."""

def peek(address: int, size: int, /) -> bytes:
    """Up to 255 bytes of this process's memory. Empty if they cannot be read."""

def set_tensor_offsets(kind: type, body_at: int, sizes_at: int, summary_at: int, checks: dict[int, int], /) -> None:
    """The offsets of the pointer to the TensorImpl, and in that of the sizes and of numel, dtype and device.

    `checks` has the device types that may be read in place, each with the number of tensors to compare first.
    """

def set_options_offsets(kind: type, root_at: int, reduce_op_at: int, async_at: int, /) -> None:
    """Offsets into the C++ object, or -1."""

def find_symbol(library: bytes, name: str, /) -> int:
    """Its address in a loaded library or in that library's dependencies, or 0."""

def set_counter_function(slot: int, group: object, backend: int, function: int, /) -> None:
    """The addresses of the group's C++ backend, and of the member function that returns its counter."""

def set_tensor_access(
    base: type,
    tensor: type,
    parameter: type,
    has_torch_function: Callable[[object], bool],
    disable_torch_function: Callable[[], AbstractContextManager[None]],
    is_on_cpu: Callable[[object], bool],
    integer: Callable[[object], int | None],
    integers: Callable[[object], list[int] | None],
    /,
) -> None:
    """What the taps need to read a tensor's public attributes without running the job's code."""

def has_own_dispatch(value: object, /) -> bool:
    """True for a tensor subclass that defines __torch_dispatch__."""

def record_loss(lost: int, /) -> None:
    """Adds LOST_ flags to the journal, now or when it is opened."""

def post(ring: int, text: str, /) -> int:
    """Writes an event to a ring. Returns its serial, or 0 if it does not fit."""

def intern(text: str, /) -> int: ...
def site() -> int:
    """Interns the current Python stack."""

def add_group(
    flags: int, created_ns: int, name: str, members: int, description: str, rank_and_size: tuple[int, int] = ..., /
) -> int:
    """Returns the group's slot, or -1 if every slot holds a live group."""

def close_group(slot: int, /) -> None: ...
def group_serial(slot: int, /) -> int: ...
def set_backend_counter(slot: int, counter: int, /) -> None: ...
def span(facts: bytes, /) -> AbstractContextManager[None]:
    """A phase. `facts` are the members of a JSON object, without its braces."""

def note(facts: dict[str, object], /) -> bool:
    """Returns False and writes nothing unless every value is plain and all of them fit."""

def progress(done: object, pending: object, /) -> bool:
    """Returns False and counts nothing unless they are plain ints. `pending` may be None."""

def repeat_progress(done: object, pending: object, /) -> bool:
    """Like progress(), but returns False until the process has reported something."""

def requests(
    arrived: int, finished: int, latency_ns: int, outputs: int, first_output_ns: int, oldest_ns: int, /
) -> None:
    """Adds to the totals. Only `oldest_ns` is set."""

def loop_lag(lag_ns: int, /) -> None: ...
def forget_pending() -> None:
    """From then on, `pending` is ignored."""

def enter(
    slot: int, name: str, flags: int, peer: int, tag: int, tensor: object, caller: FrameType, /
) -> tuple[int, int, int] | None:
    """Opens an operation on a group that torch does not know. Returns what leave() needs."""

def leave(entered: tuple[int, int, int], failed: bool, work: object, /) -> None: ...
def wait(work: object, failed: bool | None, /) -> None:
    """With None a wait for the work begins, and otherwise it ends."""

def invalidate_foreign_positions() -> None:
    """Flags the positions in all foreign groups as not comparable between ranks."""

def enable_cuda_events(torch_cuda: dict[str, Any], torch_bindings: dict[str, Any], /) -> None:
    """Takes the two modules' namespaces. CUDA events are recorded once torch has initialised CUDA."""

def record_step_event() -> None: ...
def set_capture(on_captured: Callable[[int, int, int, int, int, int, int, int, int, bytes], None] | None, /) -> None:
    """Until it is given None, operations that are being captured go to this function instead of the journal."""

def count_captured(slot: int, steps: int, /) -> None:
    """The backend's counter took that many steps for operations that did not run."""

def begin_replay(graph: object, /) -> object: ...
def end_replay(begun: object, error: BaseException | None, /) -> None: ...
def set_method(owner: type, name: str, method: object, /) -> None: ...
def hold_failed_exit(path: bytes, seconds: int, /) -> None: ...
def record_exit(status: int, /) -> None: ...
def recorder_copy_is_live() -> bool: ...
def tap(
    original: object,
    kind: str,
    name: str = ...,
    roles: bytes = ...,
    keyword_roles: dict[str, str] = ...,
    flags: int = ...,
    has_root: bool = ...,
    has_reduce_op: bool = ...,
    /,
) -> Any:
    """A recording wrapper for a method of ProcessGroup or Work."""

def hook(
    original: object,
    before: Callable[..., Any] | None,
    after: Callable[..., object] | None,
    wants_result: bool = ...,
    /,
) -> Any:
    """A wrapper that calls before(*args, **kwargs), the original, then after(before's result, error[, result])."""

def method_hook(original: object, before: Callable[..., Any], after: Callable[..., object] | None, /) -> Any:
    """A hook in the exact form of the pybind11 method that it replaces. A method can have only one."""

def stand_in(original: object, substitute: Callable[..., Any], /) -> Any:
    """A wrapper that looks like the original, and calls the substitute."""

def handled_filter(note: Callable[[Any, BaseException, int], bool], /) -> Callable[..., None]:
    """A callback for sys.monitoring's EXCEPTION_HANDLED that passes only rare ones on."""
