"""What `py-spy dump --json` prints."""

import msgspec

from hangdoctor.model.code import Frame, Frames


class Local(msgspec.Struct):
    name: str
    addr: int
    arg: bool
    repr: str | None = None


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int
    module: str | None = None
    locals: list[Local] | None = None


class DumpedThread(msgspec.Struct):
    thread_id: int
    frames: list[_Frame]
    thread_name: str | None = None
    os_thread_id: int | None = None
    owns_gil: bool = False
    pid: int = 0

    @property
    def plain_frames(self) -> Frames:
        return tuple(Frame(frame.filename, frame.line, plain_function(frame.name)) for frame in self.frames)


def plain_function(name: str) -> str:
    """Every other source has plain function names, where py-spy has `Class.method`."""
    return name.rpartition(".")[2]
