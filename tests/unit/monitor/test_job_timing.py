"""When a job with agents is sampled, which time counts as waiting, and what counts as recovery."""

from dataclasses import dataclass, field
from itertools import pairwise

import pytest
from support.fake_clock import FakeClock
from support.findings import fault

from hangdoctor.analysis.escalation import OpenWait
from hangdoctor.collectors.journals.process_journal import Observed
from hangdoctor.model.diagnosis import Diagnosis
from hangdoctor.model.operations import Group, Operation
from hangdoctor.model.progress import Progress
from hangdoctor.model.snapshot import Ending, Phase, Process, Snapshot, Thresholds
from hangdoctor.monitor.faults import OpenFault, ReportedFaults
from hangdoctor.monitor.settings import Settings
from hangdoctor.monitor.stragglers import StragglerTracker
from hangdoctor.monitor.targets.job.recovery import has_finished_since, has_recovered
from hangdoctor.monitor.targets.job.sampling import SamplingSchedule
from hangdoctor.monitor.targets.job.target import JobTarget
from hangdoctor.monitor.targets.job.wait_timer import WaitTimer


@dataclass(eq=False)
class FakeProcess:
    progressed_ns: int = 0
    waiting_since_ns: set = field(default_factory=set)
    phases: list = field(default_factory=list)
    observed: Observed = field(default_factory=Observed)
    is_stopped: bool = False
    has_ended = lacks_recorder = False
    progress, pending_since_ns, advanced_ns, excused_ns = None, 0, 0, 0

    def heartbeat_is_stale(self, now_ns):
        return self.is_stopped

    def stopped_by(self, now_ns):
        return "a signal" if self.is_stopped else None


def sample_times(seconds, stops_at=None, suspect_from=None, in_incident=False, tail_covers_s=60):
    """Of a job that makes progress until `stops_at`, with the default threshold of 15 s and a tick of 0.2 s."""
    clock, schedule, process, times = FakeClock(), SamplingSchedule(), FakeProcess(), []
    while (now_s := clock.monotonic()) < seconds:
        if stops_at is None or now_s <= stops_at:
            process.progressed_ns = clock.time_ns()
        if now_s == suspect_from:
            schedule.suspect_since_ns = clock.time_ns()
        if schedule.is_due([process], Thresholds(), in_incident, clock.time_ns()):
            schedule.sampled([process], clock.time_ns())
            oldest = Operation("all_reduce", 1, 1, "finished", clock.time_ns() - tail_covers_s * 10**9)
            tails = Snapshot([Process(1, 0, role="rank", rank=0, operations=[oldest])])
            schedule.note_coverage(tails, clock.time_ns())
            times.append(now_s)
        clock.sleep(0.2)
    return times


def test_job_that_makes_progress_is_sampled_once_in_two_thresholds():
    assert sample_times(100) == [0, 30, 60, 90]


def test_only_a_fast_loop_is_sampled_less_often_as_it_ages():
    assert sample_times(220, tail_covers_s=1) == [0, 30, 60, 90, 150, 210]
    assert sample_times(160, tail_covers_s=20) == [0, 30, 60, 90, 120, 150]


def test_wait_is_sampled_after_one_second_and_then_every_two():
    assert sample_times(16, stops_at=10) == [0, 11, 13, 15]


def test_suspect_job_is_sampled_fast_until_its_verdict_is_overdue():
    times = sample_times(40, stops_at=0, suspect_from=8)
    intervals = {start: round(end - start, 1) for start, end in pairwise(times)}
    assert {gap for start, gap in intervals.items() if 8 <= start < 25} == {0.4}
    assert {gap for start, gap in intervals.items() if start > 26} == {2}
    assert len(sample_times(40, stops_at=0, suspect_from=8, in_incident=True)) == 21


def test_exit_or_a_clock_that_was_set_back_is_sampled_at_once():
    schedule, process = SamplingSchedule(), FakeProcess(progressed_ns=(now_ns := FakeClock().time_ns()))
    schedule.sampled([process], now_ns)
    assert not schedule.is_due([process], Thresholds(), False, now_ns)
    assert schedule.is_due([process], Thresholds(), False, now_ns - 1)
    process.observed.ending = Ending(now_ns, 1)
    assert schedule.is_due([process], Thresholds(), False, now_ns)


SITE = 7


def thresholds_after_a_wait(seconds, during=lambda waiter, other: None, stall_after=None):
    clock, timer, settings = FakeClock(), WaitTimer(), Settings(stall_after=stall_after)
    waiter, other = FakeProcess(waiting_since_ns={clock.time_ns()}), FakeProcess()
    during(waiter, other)
    timer.call_sites.identify({clock.time_ns(): OpenWait(SITE, False, 0)})
    for _ in range(seconds):
        timer.update({waiter: "rank", other: "rank"}, settings, clock.time_ns())
        clock.sleep(1)
    waiter.waiting_since_ns, waiter.is_stopped, other.is_stopped, other.phases = set(), False, False, []
    timer.update({waiter: "rank", other: "rank"}, settings, clock.time_ns())
    return timer.thresholds(settings)


def stop(*processes):
    for process in processes:
        process.is_stopped = True


def test_threshold_is_learned_from_a_wait_unless_the_user_chose_one():
    learned = [thresholds_after_a_wait(seconds) for seconds in (2, 10, 100)]
    assert [thresholds.by_call_site for thresholds in learned] == [{}, {SITE: 40}, {SITE: 120}]
    assert {thresholds.stall_after_s for thresholds in learned} == {15}
    chosen = thresholds_after_a_wait(10, stall_after=5)
    assert (chosen.stall_after_s, chosen.chosen_by_user, chosen.by_call_site) == (5, True, {})


@pytest.mark.parametrize(
    "excuse",
    [
        lambda waiter, other: other.phases.append(Phase("checkpoint", 1, timeout_s=600)),
        lambda waiter, other: other.phases.append(Phase("idle", 1, idle=True)),
        lambda waiter, other: stop(other),
        stop,
    ],
)
def test_excused_wait_does_not_raise_the_threshold(excuse):
    assert thresholds_after_a_wait(10, excuse).by_call_site == {}


def test_time_is_not_counted_only_while_the_whole_job_is_stopped():
    assert thresholds_after_a_wait(10, stop).counting_from_ns == FakeClock().time_ns() + 9 * 10**9
    assert thresholds_after_a_wait(10, lambda waiter, other: stop(other)).counting_from_ns == 0


SEEN_NS = 1000


def rank(number, state="blocked", finished_ns=0, **fields):
    operations = [Operation("all_reduce", 1, 1, state, SEEN_NS - 1, finished_ns=finished_ns)]
    return Process(100 + number, 2 * SEEN_NS, role="rank", rank=number, operations=operations, **fields)


@pytest.mark.parametrize(
    ("kind", "was_in_phase", "later", "expected"),
    [
        ("absent", False, [rank(0, "finished", SEEN_NS + 1), rank(1)], True),
        ("absent", False, [rank(0), rank(1, "finished", SEEN_NS + 1)], False),
        ("absent", False, [rank(0, "failed", SEEN_NS + 1), rank(1)], False),
        ("absent", False, [rank(0, "finished", SEEN_NS + 1), rank(1, ending=Ending(SEEN_NS + 2, 1))], False),
        ("absent", False, [rank(0, "finished", SEEN_NS + 1), rank(1, stopped_by="a signal")], False),
        ("stall", False, [rank(0, progress=Progress(5, SEEN_NS + 1, SEEN_NS + 1, pending=2))], True),
        ("stall", False, [rank(0, progress=Progress(5, SEEN_NS + 1, SEEN_NS - 1, pending=2))], False),
        ("stall", False, [rank(0, progress=Progress(5, SEEN_NS + 1, SEEN_NS - 1, pending=0))], True),
        ("stall", True, [rank(0)], True),
        ("stall", True, [rank(0, phases=[Phase("prefill", 1)])], False),
        ("stall", False, [rank(0)], False),
    ],
)
def test_recovery(kind, was_in_phase, later, expected):
    reported = OpenFault(fault(kind, [1], waiting=[0]), "hung", 0, SEEN_NS, was_in_phase, {0, 1})
    assert has_recovered(reported, Snapshot(later)) == expected


@pytest.mark.parametrize(
    ("number", "group", "finished_ns", "status", "expected"),
    [
        (1, "g", SEEN_NS + 1, 0, True),
        (1, "g", SEEN_NS - 1, 0, False),
        (1, "g", SEEN_NS + 1, 1, False),
        (1, "another", SEEN_NS + 1, 0, False),
        (5, "g", SEEN_NS + 1, 0, False),
    ],
)
def test_recovery_of_a_node_that_has_finished(number, group, finished_ns, status, expected):
    reported = OpenFault(fault("absent", [1], waiting=[0]), "hung", 0, 0, False, {0, 1})
    groups = [Group(1, "1", (0, 1), label=group)]
    final = Snapshot([rank(number, "finished", finished_ns, groups=groups, ending=Ending(finished_ns, status))])
    assert has_finished_since(reported, final, now_s=SEEN_NS / 1e9) == expected


def test_straggler_is_named_once_and_only_after_a_whole_window():
    tracker, late_rank_by_second = StragglerTracker(set()), [1] * 8 + [2] * 8 + [None] + [2] * 30
    named = []
    for second, late in enumerate(late_rank_by_second):
        findings = [] if late is None else [fault("straggler", [late], waiting=[])]
        if finding := tracker.observe(Diagnosis(state="healthy", findings=findings), second, window_s=10):
            named.append((second, finding.culprits))
    assert named == [(27, [2])]


@dataclass(eq=False)
class BusyEngine(FakeProcess):
    def poll_lightly(self):
        return True


def test_steps_between_two_full_ticks_are_not_learned_as_one_long_step():
    clock, engine = FakeClock(), BusyEngine()
    target = JobTarget({engine: "engine"}, ReportedFaults(), clock, print)
    target._schedule.is_due = lambda *_: False
    began_ns, step_ns = clock.time_ns(), 2_200_000_000
    for tick in range(200):
        clock.sleep(0.8)
        engine.advanced_ns = engine.pending_since_ns = clock.time_ns() - (clock.time_ns() - began_ns) % step_ns
        assert target.poll_lightly() if tick % 3 else target.sample() is None
    assert target.thresholds.progress_s == 15
