"""One process of a job that `attach` looks at. It only ever reads."""

import contextlib
import platform
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from hangdoctor.collectors import agent_stacks, blocked_calls, cold_history, permissions, procfs, pyspy, secrets
from hangdoctor.collectors.deadline import Unavailable
from hangdoctor.collectors.discovery import Seen
from hangdoctor.collectors.memory import Memory
from hangdoctor.collectors.python_objects import PythonObjects
from hangdoctor.collectors.recorder_layout import torch_version
from hangdoctor.collectors.recorder_memory import Entry, RecorderReader
from hangdoctor.collectors.recorder_symbols import find_recorders, loaded_torch_libraries, torch_folder
from hangdoctor.collectors.stack_trail import StackTrail
from hangdoctor.collectors.symbols import as_seen_by, mapped_files
from hangdoctor.collectors.torch_state import TorchState, read_environment, read_torch_state
from hangdoctor.journal import places
from hangdoctor.model.code import Frame, Stack
from hangdoctor.model.operations import SetupCall
from hangdoctor.model.snapshot import Ending, Gap, Process

_STACKS_S = 2.0
_MAX_LOCAL = 200
_GLOO_WORKER = "pt_gloo_runloop"  # it wakes only for a collective
_RECORDER = "the Flight Recorder"


class ColdProcess:
    def __init__(self, seen: Seen) -> None:
        self.seen, self.gaps = seen, dict[str, Gap]()
        self.process = Process(seen.pid, time.time_ns(), platform.node(), seen.stat.parent_pid)
        self.process.command = secrets.mask_command(seen.command)
        self.environment, self.state = seen.environment, TorchState({})
        self.looks: list[pyspy.StackWithLocals] = []
        self.entries: list[Entry] | None = None
        """None where there is no recorder to read."""
        self._python: PythonObjects | None = None
        self._recorder: RecorderReader | None = None
        self._trail, self._counts = StackTrail(), set[int]()
        self._stopped_by: set[str | None] = set()
        self._has_state = not seen.has_torch and seen.is_readable

    @contextlib.contextmanager
    def _noting(self, what: str) -> Iterator[None]:
        try:
            yield
        except (PermissionError, psutil.AccessDenied, permissions.Denied):
            self.gaps["memory"] = Gap("memory and stacks", str(permissions.denied()), self.seen.pid)
        except (Unavailable, OSError, psutil.Error) as error:
            self.gaps[what] = Gap(what, str(error), self.seen.pid)

    def open(self) -> None:
        pid = self.seen.pid
        with self._noting("memory"):
            self.process.started_ns = int(psutil.Process(pid).create_time() * 1e9)
            memory = Memory(pid)
            with self._noting("process groups") if self.seen.has_torch else contextlib.suppress(Unavailable):
                self._python = PythonObjects(memory) if self.seen.has_python else None
                self._read_state()
            if self.seen.has_torch:
                with self._noting(_RECORDER):
                    self.process.versions["torch"] = torch_version(torch_folder(pid, loaded_torch_libraries(pid)))
                    self._recorder = RecorderReader(memory, find_recorders(pid), self._python)
        self.process.environment = secrets.allowed_environment(self.environment)

    def _read_state(self) -> None:
        if self._python:
            self.process.versions["python"] = f"3.{self._python.minor}" if self._python.minor > 10 else "3.10 or older"
            self.environment = {**self.environment, **read_environment(self._python)}
            self.state, self._has_state = read_torch_state(self._python), True

    def look(self) -> None:
        stat = procfs.read_stat(self.seen.pid)
        self._stopped_by.add(procfs.stopped_by(self.seen.pid, stat) if stat else None)
        if self._recorder:
            with self._noting(_RECORDER):
                self._counts.add(self._recorder.count())
        if self.seen.has_python and "memory" not in self.gaps:
            self.looks = []
            with self._noting("Python stacks"):
                looks = pyspy.read_stacks_with_locals(self.seen.pid, _STACKS_S)
                self.looks = [look for look in looks if agent_stacks.without_responder([look.stack])]
                self.gaps.pop("Python stacks", None)
            self.process.stacks = self._trail.extend([look.stack for look in self.looks])

    def finish(self) -> None:
        """Reads what must be as fresh as the last look."""
        self.process.observed_ns = now_ns = time.time_ns()
        stat = procfs.read_stat(self.seen.pid)
        if stat is None or stat.has_ended or stat.start_ticks != self.seen.stat.start_ticks:
            self.process.ending = (
                procfs.ending_from_status(stat.wait_status, now_ns) if stat and stat.has_ended else Ending(now_ns)
            )
            self.process.started_ns, self.process.stacks, self.looks = 0, [], []
            self.gaps = {"history": Gap("the history", "it ended while it was watched", self.seen.pid)}
            return
        self.process.stopped_by = None if None in self._stopped_by else next(iter(self._stopped_by), None)
        if self.seen.has_torch:
            with self._noting("process groups"):
                self._read_state()
        if self._recorder:
            with self._noting(_RECORDER):
                if self._recorder.is_off():
                    raise Unavailable("it is switched off; leave TORCH_FR_BUFFER_SIZE unset next time")
                self.entries = self._recorder.entries()
                self._counts.add(self._recorder.count())

    def keep_locals(self) -> None:
        for stack, by_frame in self.looks:
            for frame, variables in reversed(list(zip(stack.frames, by_frame, strict=True))):
                for name, local in variables.items():
                    shown = secrets.mask_command([f"{name}={local.repr}"])[0].partition("=")[2]
                    stack.locals[f"{frame.function}.{name}"] = shown[:_MAX_LOCAL]

    def _is_at_rest(self, stack: Stack, has_recorder: bool) -> bool:
        """A healthy loop may be caught in the same call at every look, but then its thread has run in between."""
        thread = self.process.thread_of(stack)
        if stack.has_moved or not stack.earlier:
            return False
        if thread is None or not thread.has_run:
            return True
        on_device = any(group.on_device for group in self.process.groups)  # where a wait spins
        is_link = stack.frames[0].function in ("send", "recv", "monitored_barrier") and not on_device
        return len(self._counts) == 1 and not is_link if has_recorder else on_device

    def build_history(self, since_ns: int, has_recorder: bool, source_text: Callable[[Frame], str]) -> None:
        process, state = self.process, self.state
        if process.ending:
            return
        process.groups = [group for groups in state.groups.values() for group in groups]
        process.history_unread = not self._has_state or not (self.looks or process.stopped_by)
        if has_recorder:
            cold_history.add_recorded(process, self.entries or [])
            cold_history.release_early_links(process, source_text)
        for group in () if has_recorder else process.groups:
            group.numbering = "stacks"
        setups = ((blocked_calls.blocked_setup(look, self._python, since_ns), look.stack) for look in self.looks)
        setup, frames = next(((call, stack.frames) for call, stack in setups if call), (None, ()))
        cold_history.add_setup_calls(process, state, setup, frames)
        if self.entries and not state.groups and not setup:
            at_ns = self.entries[-1].created_ns
            process.setup_calls.append(SetupCall("destroy_process_group", "finished", at_ns, whole_job=True))
        if setup or not state.groups:
            return
        if not has_recorder and any(thread.has_run and thread.name == _GLOO_WORKER for thread in process.threads):
            process.communicated_ns = process.observed_ns
        for look in self.looks:
            stack, call = look.stack, blocked_calls.blocked_call(look, state, self._python)
            may_wait = not has_recorder and stack.is_main
            waits = [
                may_wait and cold_history.may_synchronise((at,), source_text)
                for at in (stack.frames[0], *stack.earlier)
            ]
            if not self._is_at_rest(stack, has_recorder):
                if call or any(blocked_calls.is_communicating((frame,)) for frame in stack.earlier) or any(waits):
                    process.communicated_ns = process.observed_ns
            elif call and (has_recorder or not state.world[0].on_device):
                cold_history.add_blocked(process, stack, call, since_ns, has_recorder)
            elif call or waits[0]:
                cold_history.add_unrecorded_wait(process, stack, state, since_ns)

    @property
    def journal(self) -> Path | None:
        with contextlib.suppress(OSError):
            # A forked child has its parent's mapped as well.
            own = f"{procfs.id_inside(self.seen.pid, self.seen.pid)}-"
            for name, mapping in mapped_files(self.seen.pid, places.JOURNAL).items():
                if name.startswith(own) and name.endswith(places.JOURNAL):
                    return as_seen_by(self.seen.pid, mapping.path)
        return None
