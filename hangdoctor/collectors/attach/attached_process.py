"""One process of a job that `attach` observes. Nothing here writes to the process or pauses it."""

import contextlib
import platform
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from hangdoctor.collectors.deadline import Unavailable
from hangdoctor.collectors.discovery.host_jobs import ProcessInfo
from hangdoctor.collectors.flight_recorder import rank_history
from hangdoctor.collectors.flight_recorder.recorder_layout import torch_version
from hangdoctor.collectors.flight_recorder.recorder_memory import MemoryEntry, RecorderReader
from hangdoctor.collectors.flight_recorder.recorder_symbols import find_recorders, loaded_torch_libraries, torch_folder
from hangdoctor.collectors.memory.process_memory import Memory
from hangdoctor.collectors.memory.python_objects import PythonObjects
from hangdoctor.collectors.memory.symbols import as_seen_by, mapped_files
from hangdoctor.collectors.memory.torch_state import TorchState, read_environment, read_torch_state
from hangdoctor.collectors.proc import permissions, procfs
from hangdoctor.collectors.stacks import agent_stacks, blocked_calls, pyspy
from hangdoctor.collectors.stacks.stack_history import StackHistory
from hangdoctor.journal import storage
from hangdoctor.model.code import Frame, Stack
from hangdoctor.model.operations import Group, SetupCall
from hangdoctor.model.snapshot import Ending, Gap, Process
from hangdoctor.readers import masking

_STACKS_S = 2.0
_MAX_LOCAL_LENGTH = 200
_GLOO_WORKER = "pt_gloo_runloop"  # it wakes only for a collective
_UNRECORDED_ON_GLOO = ("send", "recv", "monitored_barrier")
_RECORDER = "the Flight Recorder"
_MEMORY = "memory"


class AttachedProcess:
    def __init__(self, info: ProcessInfo) -> None:
        self.info, self.gaps = info, dict[str, Gap]()
        self.process = Process(info.pid, time.time_ns(), platform.node(), info.stat.parent_pid)
        self.process.command = masking.mask_command(info.command)
        self.environment, self.state = info.environment, TorchState({})
        self.last_stacks: list[pyspy.StackWithLocals] = []
        self.entries: list[MemoryEntry] | None = None
        """None where there is no recorder to read."""
        self.unnamed_group: Group | None = None
        self._python: PythonObjects | None = None
        self._recorder: RecorderReader | None = None
        self._stack_history, self._recorder_counts = StackHistory(), set[int]()
        self._stopped_by: set[str | None] = set()
        self._has_state = not info.has_torch and info.is_readable

    @property
    def is_readable(self) -> bool:
        return _MEMORY not in self.gaps

    @contextlib.contextmanager
    def _gap_on_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except (PermissionError, psutil.AccessDenied, permissions.Denied):
            self.gaps[_MEMORY] = Gap("memory and stacks", str(permissions.denied()), self.info.pid)
        except (Unavailable, OSError, psutil.Error) as error:
            self.gaps[what] = Gap(what, str(error), self.info.pid)

    def open(self) -> None:
        pid = self.info.pid
        with self._gap_on_failure(_MEMORY):
            self.process.started_ns = int(psutil.Process(pid).create_time() * 1e9)
            memory = Memory(pid)
            with self._gap_on_failure("process groups") if self.info.has_torch else contextlib.suppress(Unavailable):
                self._python = PythonObjects(memory) if self.info.has_python else None
                self._read_state()
            if self.info.has_torch:
                with self._gap_on_failure(_RECORDER):
                    self.process.versions["torch"] = torch_version(torch_folder(pid, loaded_torch_libraries(pid)))
                    self._recorder = RecorderReader(memory, find_recorders(pid), self._python)
        self.process.environment = masking.allowed_environment(self.environment)

    def _read_state(self) -> None:
        if self._python:
            self.process.versions["python"] = f"3.{self._python.minor}" if self._python.minor > 10 else "3.10 or older"
            self.environment = {**self.environment, **read_environment(self._python)}
            self.state, self._has_state = read_torch_state(self._python), True

    def sample(self) -> None:
        stat = procfs.read_stat(self.info.pid)
        self._stopped_by.add(procfs.stopped_by(self.info.pid, stat) if stat else None)
        if self._recorder:
            with self._gap_on_failure(_RECORDER):
                self._recorder_counts.add(self._recorder.count())
        if self.info.has_python and self.is_readable:
            self.last_stacks = []
            with self._gap_on_failure("Python stacks"):
                threads = pyspy.read_stacks_with_locals(self.info.pid, _STACKS_S)
                self.last_stacks = [thread for thread in threads if agent_stacks.without_responder([thread.stack])]
                self.gaps.pop("Python stacks", None)
            self.process.stacks = self._stack_history.extend([thread.stack for thread in self.last_stacks])

    def sample_places(self) -> None:
        """Adds to where each thread was seen, and keeps the stacks that the snapshot has."""
        kept = self.process.stacks
        self.sample()
        latest, self.process.stacks = {stack.thread: stack for stack in self.process.stacks}, kept
        for stack in kept:
            if sampled := latest.get(stack.thread):
                stack.earlier, stack.visits = sampled.earlier, sampled.visits

    def finish(self) -> None:
        """Reads what must be as fresh as the last sample."""
        self.process.observed_ns = now_ns = time.time_ns()
        stat = procfs.read_stat(self.info.pid)
        if stat is None or stat.has_ended or stat.start_ticks != self.info.stat.start_ticks:
            self.process.ending = (
                procfs.ending_from_status(stat.wait_status, now_ns) if stat and stat.has_ended else Ending(now_ns)
            )
            self.process.started_ns, self.process.stacks, self.last_stacks = 0, [], []
            self.gaps = {
                "history": Gap(
                    "the history of operations", "the process ended while hangdoctor was reading it", self.info.pid
                )
            }
            return
        self.process.stopped_by = None if None in self._stopped_by else next(iter(self._stopped_by), None)
        if self.info.has_torch:
            with self._gap_on_failure("process groups"):
                self._read_state()
        if self._recorder:
            with self._gap_on_failure(_RECORDER):
                if self._recorder.is_off():
                    raise Unavailable("it is switched off; unset TORCH_FR_BUFFER_SIZE for the next run")
                # gloo's entries alone would make every group on the device look unused.
                if self._recorder.device_gap and any(g.on_device for own in self.state.groups.values() for g in own):
                    raise Unavailable(self._recorder.device_gap)
                self.entries = self._recorder.entries()
                self._recorder_counts.add(self._recorder.count())
        is_in_call = any(blocked_calls.is_communicating(thread.stack.frames) for thread in self.last_stacks)
        if is_in_call and self.entries and self.entries[-1].retired:  # it may have ended since the last sample
            self.sample()

    def keep_locals(self) -> None:
        for stack, by_frame in self.last_stacks:
            for frame, variables in reversed(list(zip(stack.frames, by_frame, strict=True))):
                for name, local in variables.items():
                    shown = masking.mask_value(name, str(local.repr))
                    stack.locals[f"{frame.function}.{name}"] = shown[:_MAX_LOCAL_LENGTH]

    def _is_blocked(self, stack: Stack, has_recorder: bool) -> bool:
        """A healthy loop may be in the same call in every sample, but then its thread has run in between."""
        thread = self.process.thread_of(stack)
        if stack.has_moved or not stack.earlier:
            return False
        if thread is None or not thread.has_run:
            return True
        waits_by_spinning = any(group.on_device for group in self.process.groups)
        if not has_recorder:
            return waits_by_spinning
        is_unrecorded_call = stack.frames[0].function in _UNRECORDED_ON_GLOO and not waits_by_spinning
        return len(self._recorder_counts) == 1 and not is_unrecorded_call

    def build_history(self, since_ns: int, has_recorder: bool, source_text: Callable[[Frame], str]) -> None:
        process, state = self.process, self.state
        if process.ending:
            return
        process.groups = [group for groups in state.groups.values() for group in groups]
        process.groups += filter(None, [self.unnamed_group])
        process.history_unread = not self._has_state or not (self.last_stacks or process.stopped_by)
        if has_recorder:
            rank_history.add_recorded(process, self.entries or [])
            rank_history.release_early_links(process, source_text)
        else:
            for group in process.groups:
                group.numbering = "stacks"
        is_in_setup = self._add_setup_calls(since_ns)
        if is_in_setup or not state.groups:
            return
        if not has_recorder and any(thread.has_run and thread.name == _GLOO_WORKER for thread in process.threads):
            process.communicated_ns = process.observed_ns
        for thread in self.last_stacks:
            self._add_current_call(thread, since_ns, has_recorder, source_text)

    def _add_setup_calls(self, since_ns: int) -> bool:
        """Returns whether the process is blocked in one."""
        setups = ((blocked_calls.blocked_setup(t, self._python, since_ns), t.stack) for t in self.last_stacks)
        setup, frames = next(((call, stack.frames) for call, stack in setups if call), (None, ()))
        rank_history.add_setup_calls(self.process, self.state, setup, frames)
        if self.entries and not self.state.groups and not setup:
            at_ns = self.entries[-1].created_ns
            self.process.setup_calls.append(SetupCall("destroy_process_group", "finished", at_ns, whole_job=True))
        return setup is not None

    def _add_current_call(
        self, thread: pyspy.StackWithLocals, since_ns: int, has_recorder: bool, source_text: Callable[[Frame], str]
    ) -> None:
        process, state, stack = self.process, self.state, thread.stack
        call = blocked_calls.blocked_call(thread, state, self._python)

        def may_wait_for_device(frame: Frame) -> bool:
            return not has_recorder and stack.is_main and rank_history.may_synchronise((frame,), source_text)

        if not self._is_blocked(stack, has_recorder):
            was_in_call = any(blocked_calls.is_communicating((frame,)) for frame in stack.earlier)
            if call or was_in_call or any(map(may_wait_for_device, (stack.frames[0], *stack.earlier))):
                process.communicated_ns = process.observed_ns
        elif call and (has_recorder or not state.world[0].on_device):
            rank_history.add_blocked(process, stack, call, since_ns, has_recorder)
        elif call or may_wait_for_device(stack.frames[0]):
            rank_history.add_unrecorded_wait(process, stack, state, since_ns)

    @property
    def journal(self) -> Path | None:
        with contextlib.suppress(OSError):
            # A forked child also has its parent's journal mapped.
            own = f"{procfs.id_inside(self.info.pid, self.info.pid)}-"
            for name, mapping in mapped_files(self.info.pid, storage.JOURNAL).items():
                if name.startswith(own) and name.endswith(storage.JOURNAL):
                    return as_seen_by(self.info.pid, mapping.path)
        return None
