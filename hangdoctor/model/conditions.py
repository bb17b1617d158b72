"""What the kernel shows of a process: what each thread is blocked on, and what it is short of."""

from typing import Literal

from msgspec import Struct

BlockerKind = Literal["full pipe", "empty pipe", "socket", "file lock", "file", "child", "futex", "sleep"]


class Holder(Struct, frozen=True):
    pid: int
    command: str


class Blocker(Struct, omit_defaults=True):
    kind: BlockerKind
    what: str = ""
    """The file, the descriptor or the peer's address."""
    holders: tuple[Holder, ...] = ()
    """The processes on this host that could end the wait."""


class Thread(Struct, omit_defaults=True):
    tid: int
    name: str
    state: str
    """The kernel's letter: R running, S sleeping, D uninterruptible."""
    kernel_function: str = ""
    cpu_share: float = 0.0
    has_run: bool = False
    """At any time while it was watched."""
    blocker: Blocker | None = None
    native_frames: tuple[str, ...] = ()
    """Innermost first."""


class Pressure(Struct, omit_defaults=True):
    throttled_share: float = 0.0
    """Of the scheduler's periods, while it was watched."""
    major_faults_per_s: float = 0.0
    swapped_bytes: int = 0
    full_folders: tuple[str, ...] = ()
