"""One process that has a journal, as the coordinator follows it over time."""

import contextlib
import weakref
from operator import attrgetter
from pathlib import Path

from hangdoctor.collectors.activity.meter import ActivityMeter
from hangdoctor.collectors.deadline import Unavailable, gather, wait_until
from hangdoctor.collectors.flight_recorder.recorder_symbols import TorchNotLoaded, find_recorders
from hangdoctor.collectors.journals.process_journal import Observed, read_journal, save_observed
from hangdoctor.collectors.proc import cgroups, procfs
from hangdoctor.collectors.proc.exits import ExitWatch
from hangdoctor.collectors.proc.oom import OomWatch
from hangdoctor.collectors.stacks import agent_stacks
from hangdoctor.collectors.stacks.stack_history import StackHistory
from hangdoctor.journal import control, counters, layout, records, streams
from hangdoctor.journal.file import Header, JournalFile
from hangdoctor.journal.nccl.file import TraceHeader, trace_path
from hangdoctor.journal.reader import describe_process, read_identity, read_phases
from hangdoctor.model.clock import Clock
from hangdoctor.model.code import Stack, Task
from hangdoctor.model.progress import Progress
from hangdoctor.model.snapshot import USAGE_WINDOW_S, Gap, Phase, Process

_GIL_HELD_AFTER_S = 1.0
_DUMP_TAKES_S = 2.0
_STALE_HEARTBEAT_NS = 500_000_000
_ALIVE_INTERVAL_NS = 1_000_000_000
_YOUNG_WAIT_NS = 900_000_000
_USAGE_KEEPS_S = 30.0
_WAITS_FOR_WORK = layout.OP_MESSAGE | layout.OP_PARKS

_event_counts = attrgetter("tap_events", "recorder_events", "stream_events", "posted_setup")
_setup_counts = attrgetter("posted_identity", "posted_exceptions", "torch_groups")
_oom_watches: weakref.WeakValueDictionary[tuple[Path, ...], OomWatch] = weakref.WeakValueDictionary()


def _oom_watch(pid: int) -> OomWatch:
    """The processes of a cgroup share one, so that its counter is read once."""
    return _oom_watches.setdefault(tuple(cgroups.folders(pid, "memory")), OomWatch(pid))


def _is_stale(heartbeat_ns: int, now_ns: int) -> bool:
    return 0 < heartbeat_ns < now_ns - _STALE_HEARTBEAT_NS


def _communicator_count(header: TraceHeader | None) -> int:
    return header.communicators if header else 0


class TrackedProcess:
    def __init__(self, path: Path, clock: Clock) -> None:
        self._clock = clock
        self.file = JournalFile(path, writable=True)
        self.header = self.file.header()
        self.identity = read_identity(self.file)
        self.pid = self.header.pid
        self.exit = ExitWatch(self.pid, self.identity.start_ticks)
        self.observed = Observed()
        self.phases: list[Phase] = []
        self.progress: Progress | None = None
        self.counter_history = counters.CounterHistory(self.file)
        self.outlived_its_job = self.may_have_next_step = False
        self.waiting_since_ns: set[int] = set()
        """When each of its current waits began."""
        self.progressed_ns = self.identity.started_ns
        self.busy_ns = self.measured_ns = self.excused_ns = 0
        self._is_member = self._has_tried_recorder = self._waits_are_stale = False
        self._waits_read_ns = self._phases_posted = 0
        self._recorder_gap: str | None = None
        self._usage: tuple[float, procfs.Usage] | None = None
        self._last_request: tuple[int, float] | None = None
        self._counters: list[int] = []
        self._counters_changed_ns = 0
        self._dumped_for: int | None = None
        self.oom: OomWatch | None = None
        self._stack_history = StackHistory()
        self.meter = ActivityMeter(self.pid, clock)
        self.trace_header: TraceHeader | None = None
        self._refresh(first=True, may_be_traced=True)

    @property
    def has_ended(self) -> bool:
        return self.observed.ending is not None

    @property
    def lacks_recorder(self) -> bool:
        """Its Flight Recorder is not being copied, so only a dump shows what its C++ code issues."""
        return bool(self.header.torch_groups) and not self.header.recorder_events

    @property
    def has_current_dump(self) -> bool:
        return self._dumped_for == self.last_activity_ns

    @property
    def advanced_ns(self) -> int:
        return self.progress.advanced_ns if self.progress else 0

    @property
    def pending_since_ns(self) -> int:
        """Since when it has had pending work and has done none. 0 if nothing is pending."""
        progress = self.progress
        return max(progress.pending_since_ns, progress.advanced_ns) if progress and progress.pending else 0

    def heartbeat_is_stale(self, now_ns: int) -> bool:
        return not self.has_ended and _is_stale(self.header.heartbeat_ns, now_ns)

    def poll(self, may_be_traced: bool) -> bool:
        """Returns whether its identity changed or it ended. `may_be_traced` is whether its folder has NCCL traces."""
        if self.has_ended:
            return False
        ending = self.exit.ending()  # before the journal, which is then final
        changed = self._refresh(first=False, may_be_traced=may_be_traced or self.is_traced or ending is not None)
        if ending:
            if self.oom and ending.status is None and ending.signal in ("SIGKILL", None):
                ending.out_of_memory = self.oom.recent_kill()
            self.observed.ending = ending
            save_observed(self.file, self.observed)
        elif self.is_traced and not self.header.heartbeat_ns:
            self._note_that_it_lives()
        return changed or ending is not None

    def _note_that_it_lives(self) -> None:
        """If the coordinator dies with the job, this shows how long the last wait lasted."""
        if (now_ns := self._clock.time_ns()) - max(self.observed.alive_ns, self.progressed_ns) >= _ALIVE_INTERVAL_NS:
            self.observed.alive_ns = now_ns
            save_observed(self.file, self.observed)

    def _refresh(self, first: bool, may_be_traced: bool) -> bool:
        before, header = self.header, self.file.header()
        self.header = header
        traced_before, self.trace_header = self.trace_header, self._read_trace_header() if may_be_traced else None
        has_new_communicator = _communicator_count(self.trace_header) != _communicator_count(traced_before)
        described = header.posted_identity != before.posted_identity or has_new_communicator
        previous, self.identity = self.identity, read_identity(self.file) if described else self.identity
        if not self.identity.is_stand_in:
            self.meter.script_pid = 0
        if not self._is_member and (header.grown or self.trace_header or not self.identity.has_agent):
            self._is_member = True
            self._start_tracking()
        if self.trace_header != traced_before:
            self._note_progress()
        has_changed = described and self.identity != previous
        if not header.grown:
            return has_changed
        first |= not before.grown
        if header.torch_groups and not self._has_tried_recorder:
            self._start_recorder_copy()
        if first or header.posted_phases != self._phases_posted:
            self.phases, self._phases_posted = read_phases(self.file), header.posted_phases
        self._follow_progress(before, first)
        if self._waits_are_stale and (first or not self._waits_are_young()):
            self._read_waits()
        return has_changed

    def _follow_progress(self, before: Header, first: bool = False) -> bool:
        advanced_ns, self.progress = self.advanced_ns, counters.read_progress(self.file)
        if has_moved := first or _event_counts(self.header) != _event_counts(before) or self.advanced_ns != advanced_ns:
            self._note_progress()
            self._waits_are_stale = True
        return has_moved

    def poll_lightly(self) -> bool:
        """A cheaper `poll`, which reads no phases or waits. If it returns False, call `poll`."""
        before, header = self.header, self.file.header()
        if self.exit.ending() or self.is_traced or not before.grown or _setup_counts(header) != _setup_counts(before):
            return False
        self.header = header
        return self._follow_progress(before)

    def _note_progress(self) -> None:
        self.progressed_ns, self._stack_history = self._clock.time_ns(), StackHistory()

    def _read_trace_header(self) -> TraceHeader | None:
        trace = self.file.trace(self.identity.start_ticks)
        return trace.header() if trace else None

    def _start_tracking(self) -> None:
        control.set_coordinator_pid(self.file)
        self.exit.follow_closely()
        self.oom = _oom_watch(self.pid)
        # Reading these takes a lock in the process, which a hung driver may hold.
        launch = gather({0: lambda: procfs.read_launch(self.pid)}, 1)[0]
        if not isinstance(launch, Unavailable):
            self.observed.command, self.observed.environment = launch
        save_observed(self.file, self.observed)

    def _waits_are_young(self) -> bool:
        """A wait has its own start time and does not matter in its first second, so it need not be read sooner."""
        return 0 <= self._clock.time_ns() - min([self._waits_read_ns, *self.waiting_since_ns]) < _YOUNG_WAIT_NS

    def _read_waits(self) -> None:
        self._waits_are_stale, self._waits_read_ns = False, self._clock.time_ns()
        tapped = records.read_open(self.file, self.header, "python")
        blocked = (r for r in tapped if r.flags & (layout.OP_BLOCKING | _WAITS_FOR_WORK) == layout.OP_BLOCKING)
        self.waiting_since_ns = {max(r.entered_ns, r.waited_ns) for r in blocked}
        self.waiting_since_ns |= {
            r.entered_ns for r in records.read_open(self.file, self.header, "flight_recorder")[:4]
        }
        if self.header.stream_limit:
            behind = (stream for stream, _ in streams.read_counts(self.file) if stream.passed < stream.enqueued)
            self.waiting_since_ns |= {s.moved_ns for s in behind if s.checked_ns - s.moved_ns < _STALE_HEARTBEAT_NS}

    def _start_recorder_copy(self) -> None:
        self._has_tried_recorder = True
        found = gather({0: lambda: find_recorders(self.pid)}, 30)[0]
        if isinstance(found, Unavailable):
            self._recorder_gap = None if isinstance(found, TorchNotLoaded) and not self.exit.stat() else str(found)
        elif found.device_gap:  # a copy of gloo's entries alone would end the dumps that stand in for it
            self._recorder_gap = found.device_gap
        else:
            control.start_recorder_copy(self.file, found.sources, found.layout)

    def sample_usage(self, tree: procfs.ProcessTree) -> None:
        now = self._clock.monotonic()
        if self._usage and now - self._usage[0] < USAGE_WINDOW_S:
            return
        usage = procfs.read_usage(self.pid, tree)
        then, before = self._usage or (now, usage)
        if 0 < now - then < _USAGE_KEEPS_S:
            self.measured_ns = self._clock.time_ns()
            self.busy_ns = self.measured_ns if usage.shows_work_since(before, now - then) else self.busy_ns
        self._usage = now, usage

    def stopped_by(self, now_ns: int) -> str | None:
        beats = self.header.heartbeat_ns and not self.heartbeat_is_stale(now_ns)
        stat = None if beats or self.has_ended else self.exit.stat()
        return procfs.stopped_by(self.pid, stat) if stat else None

    def ask(self, dump_after_s: float | None = None, wanted: int = 0) -> bool | None:
        """True if the agent answered, False if the GIL is held, None if there is no agent to ask.

        Torch's dump pauses the job, so it is requested only after the counters have not changed for a long time.
        """
        now_ns = self._clock.time_ns()
        if not self.identity.answers or self.identity.leaving_ns or self.has_ended:
            return None
        # Not `self.header`: that was read before a collection, which can take longer than a heartbeat stays fresh.
        if _is_stale(self.file.header().heartbeat_ns, now_ns):
            return None
        inactive_s = (now_ns - self.last_activity_ns) / 1e9
        wants_dump = dump_after_s is not None and self.lacks_recorder and inactive_s >= dump_after_s
        wants_dump = wants_dump and not self.has_current_dump
        if self._last_request is None or self.file.header().answered >= self._last_request[0]:
            allowed_s = _DUMP_TAKES_S if wants_dump else _GIL_HELD_AFTER_S
            self._last_request = (
                control.ask(self.file, wanted | layout.WANT_DUMP * wants_dump),
                self._clock.monotonic() + allowed_s,
            )
            if wants_dump:
                self._dumped_for = self.last_activity_ns
                self.meter.skip()  # writing the dump is not the job's work
        request, deadline = self._last_request
        if not wait_until(lambda: self.file.header().answered >= request, deadline - self._clock.monotonic()):
            return False
        issued = [slot.group.issued for slot in records.read_groups(self.file, self.file.header()).values()]
        if self.lacks_recorder and issued != self._counters:
            self._counters, self._counters_changed_ns = issued, self._clock.time_ns()
        return True

    @property
    def last_activity_ns(self) -> int:
        return max(self.progressed_ns, self._counters_changed_ns)

    def read(self, newest: int | None, answered: bool | None = None) -> Process:
        now_ns = self._clock.time_ns()
        moved_ns = self.last_activity_ns if self.lacks_recorder and not self.identity.leaving_ns else 0
        process = read_journal(self.file, self.identity, self.observed, now_ns, newest, moved_ns, bool(answered))
        if self.identity.is_stand_in and not self.has_ended:  # its rank may go on with another process
            process.ending, process.leaving_ns = None, 0
        process.stopped_by = self.stopped_by(now_ns)
        process.busy_ns, process.excused_ns = self.busy_ns, self.excused_ns
        process.may_have_next_step = self.may_have_next_step
        self.meter.add_to(process)
        process.gil_held = (
            answered is False and not process.stopped_by and not process.leaving_ns and not process.ending
        )
        if answered:
            process.stacks = self.add_stack_history(self._answered_stacks())
        return process

    def as_polled(self) -> Process:
        """Who it is, its phases and its counters. This reads nothing."""
        process = describe_process(self.identity, self.header, self._clock.time_ns())
        process.progress, process.phases = self.progress, self.phases
        return process

    def _answered_stacks(self) -> list[Stack]:
        return agent_stacks.read_answer(self.file, self.identity.main_thread)

    def ask_for_stacks(self) -> list[Stack]:
        return self._answered_stacks() if self.ask() else []

    def ask_for_tasks(self) -> list[Task]:
        return agent_stacks.read_tasks(self.file) if self.ask(wanted=layout.WANT_TASKS) else []

    def add_stack_history(self, stacks: list[Stack]) -> list[Stack]:
        """Adds where each thread was in the earlier samples since the process last made progress."""
        return self._stack_history.extend(stacks)

    def gaps(self) -> list[Gap]:
        gaps = [Gap("part of the history", problem, self.pid) for problem in self.identity.problems]
        why = self._recorder_gap
        if self.header.recorder_state == layout.RECORDER_UNREADABLE:
            why = "the process may not read its own memory with process_vm_readv"
        elif not why and self.lacks_recorder and self.observed.environment.get("TORCH_FR_BUFFER_SIZE") == "0":
            why = "it is switched off by TORCH_FR_BUFFER_SIZE=0"
        if why:
            fallback = "collectives from C++ are known only from torch's own dump, without call sites"
            gaps.append(Gap("the Flight Recorder's memory", f"{why}; {fallback}", self.pid))
        if self.header.text_used > layout.TEXT.slots:
            gaps.append(Gap("some call sites", "the journal has no more space for them", self.pid))
        if self.file.trace_error:
            gaps.append(Gap("the NCCL trace", self.file.trace_error, self.pid))
        elif self.trace_header and self.trace_header.flags & layout.TRACE_LOST_COMMUNICATORS:
            why = f"it had more than {layout.TRACE_COMMUNICATORS} communicators at once"
            gaps.append(Gap("part of the NCCL trace", why, self.pid))
        return gaps

    @property
    def is_traced(self) -> bool:
        return self.trace_header is not None

    def files(self) -> list[Path]:
        """A live process may get another journal, so its NCCL trace is not among them."""
        folder, is_over = self.file.path.parent, self.has_ended or not self.exit.was_seen_alive
        traces = [trace_path(folder, self.pid, self.identity.start_ticks)] if is_over and self.is_traced else []
        return [*folder.glob(f"{self.file.path.stem}.*"), *traces]

    def discard(self, keep_files: bool = False) -> None:
        self.file.close()
        for path in [] if keep_files else self.files():
            with contextlib.suppress(OSError):
                path.unlink()
