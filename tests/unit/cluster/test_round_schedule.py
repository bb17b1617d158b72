"""When the leader asks every node for evidence, and when it calls the job recovered."""

import pytest
from support.fake_clock import FakeClock

from hangdoctor.cluster.messages import Alarm, KillStage, NodeStatus
from hangdoctor.cluster.schedule import RoundSchedule


def rounds_in_an_hour(statuses_at, is_idle):
    schedule, rounds = RoundSchedule(clock := FakeClock()), []
    for second in range(3600):
        if schedule.is_due(statuses := statuses_at(second), 15):
            rounds.append(second)
            schedule.round_started(statuses)
            schedule.round_ended(is_idle)
        clock.sleep(1)
    return rounds


def test_an_idle_server_is_rarely_asked_for_evidence():
    def a_request_a_minute(second):
        alarm = Alarm.SUSPECT if second % 60 > 15 else Alarm.NONE
        return {"first": NodeStatus(is_idle=True), "second": NodeStatus(alarm)}

    assert 0 < len(rounds_in_an_hour(a_request_a_minute, is_idle=True)) <= 7


def test_the_end_of_an_excuse_calls_for_evidence_at_once():
    def excused_until_1000(second):
        return {"first": NodeStatus(stall_token=second >= 1015), "second": NodeStatus(Alarm.FAULT)}

    rounds = rounds_in_an_hour(excused_until_1000, is_idle=False)
    assert 1015 in rounds and len([second for second in rounds if second < 1000]) < 25


HUNG, WORKING = NodeStatus(Alarm.FAULT, progress_token=1), NodeStatus(progress_token=2)


def in_incident():
    schedule = RoundSchedule(clock := FakeClock())
    schedule.round_started({"a": HUNG, "b": WORKING})
    schedule.round_ended(was_idle=False)
    schedule.fault_found()
    return schedule, clock


@pytest.mark.parametrize(
    ("statuses", "is_due"),
    [
        ({"a": HUNG, "b": WORKING}, False),
        ({"a": HUNG, "b": NodeStatus(Alarm.SUSPECT)}, True),
        ({"a": NodeStatus(Alarm.FAULT, new_fault_token=5), "b": WORKING}, True),
        ({"a": NodeStatus(Alarm.FAULT, failed_ranks=(0,)), "b": NodeStatus(Alarm.FAULT)}, False),
        ({"a": HUNG, "b": NodeStatus(Alarm.FAULT, has_ended=True)}, False),
    ],
)
def test_during_an_incident_only_a_sign_of_another_fault_starts_a_round(statuses, is_due):
    schedule, clock = in_incident()
    clock.sleep(3600)
    assert schedule.is_due_during_incident(statuses) == is_due


@pytest.mark.parametrize(
    ("statuses", "recovered_at"),
    [
        ({"a": WORKING, "b": WORKING}, 2),
        ({"a": NodeStatus(progress_token=1), "b": WORKING}, None),
        ({"b": WORKING}, None),
        ({"a": WORKING, "b": NodeStatus(failed_ranks=(3,))}, None),
        ({"a": WORKING, "b": HUNG}, None),
    ],
)
def test_recovery_needs_progress_on_the_node_that_was_hung(statuses, recovered_at):
    schedule, clock = in_incident()
    seconds = (second for second in range(1, 100) if clock.sleep(1) or schedule.has_recovered(statuses))
    assert next(seconds, None) == recovered_at


@pytest.mark.parametrize(
    ("other", "expected"), [(KillStage.NONE, [0, 3, 6]), (KillStage.WAITING, [0, 3, 6]), (KillStage.BLOCKED, [])]
)
def test_recheck_starts_at_once_unless_a_node_still_runs_the_users_actions(other, expected):
    schedule, rounds = RoundSchedule(clock := FakeClock()), []
    schedule.round_ended(was_idle=False)
    statuses = {"first": NodeStatus(kill_stage=KillStage.WANTS_RECHECK), "second": NodeStatus(kill_stage=other)}
    for second in range(8):
        if schedule.is_recheck_due(statuses):
            rounds.append(second)
            schedule.round_started(statuses)
            schedule.round_ended(was_idle=False)
        clock.sleep(1)
    assert rounds == expected


@pytest.mark.parametrize(
    ("places", "is_due"),
    [([(7,), (8,)], True), ([(7,), (7, 8)], True), ([(7,), (7,)], False), ([(7, 8), ()], False)],
    ids=["different operations", "within a node", "one operation", "a rank runs"],
)
def test_standstill_calls_for_evidence_before_any_alarm(places, is_due):
    statuses = {str(node): NodeStatus(standstill=own) for node, own in enumerate(places)}
    assert RoundSchedule(FakeClock()).is_due(statuses, 15) == is_due


def test_slow_transfers_that_look_like_a_standstill_cause_ever_fewer_rounds():
    statuses = {"a": NodeStatus(standstill=(7,)), "b": NodeStatus(standstill=(8,))}
    assert rounds_in_an_hour(lambda second: statuses, is_idle=False) == [2**n - 2 for n in range(1, 12)]


def test_job_recovers_from_a_fault_that_was_found_before_any_alarm():
    schedule = RoundSchedule(clock := FakeClock())
    schedule.round_started({"a": NodeStatus(progress_token=1, standstill=(7, 8))})
    schedule.round_ended(was_idle=False)
    schedule.fault_found()
    clock.sleep(3)
    assert schedule.has_recovered({"a": WORKING})
