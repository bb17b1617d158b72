"""The target of a job that spans nodes. Its samples are the nodes' heartbeats, and it collects in rounds."""

from collections.abc import Callable

from hangdoctor.analysis.detectors.slowdown import window_s
from hangdoctor.analysis.escalation import needs_another_look
from hangdoctor.cluster import follower
from hangdoctor.cluster.call_comparison import ComparisonFollower, ComparisonLeader
from hangdoctor.cluster.leader import Leader, RoundResult
from hangdoctor.cluster.session import ClusterSession
from hangdoctor.cluster.survey import SurveyFollower, SurveyLeader
from hangdoctor.model.snapshot import SHORTEST_DEFAULT_STALL_S
from hangdoctor.monitor.faults import OpenFault, ReportedFaults, blocks_job, faults_in
from hangdoctor.monitor.incident import Incident
from hangdoctor.monitor.slow_waits import next_change_s
from hangdoctor.monitor.stragglers import StragglerTracker, straggler_message
from hangdoctor.monitor.target import Sample, Symptom, Target

_OUTAGE_GRACE_S = 60.0
_LOOK_AGAIN_S = 1.0


class ClusterTarget(Target):
    def __init__(
        self, session: ClusterSession, leader: Leader, faults: ReportedFaults, say: Callable[[str], None]
    ) -> None:
        self._session, self._leader, self._faults, self._say = session, leader, faults, say
        self._survey_leader, self._survey_follower = SurveyLeader(session), SurveyFollower(session)
        self._comparison_leader, self._comparison_follower = ComparisonLeader(session), ComparisonFollower(session)
        self._stragglers = StragglerTracker(faults.stragglers)
        self.result: RoundResult | None = None
        """Of the round that `collect` has just returned."""

    def sample(self) -> Sample | None:
        session = self._session
        if leader_state := session.membership.leader:
            self._comparison_follower.answer(leader_state)
            follower.answer_round(session, leader_state)
            self._survey_follower.answer(leader_state)
            session.survey, session.owes_last_survey, session.is_round_wanted = None, False, False
            session.range_request = session.difference = None
            return Sample()
        if session.is_awaiting_verdict:
            return None
        if session.open_round is None and not session.fault_round:
            self._comparison_leader.poll()
        if session.open_round is None and self._leader.is_round_due():
            self._leader.start_round()
        return Sample(has_alarm=session.open_round is not None)

    def collect(self, symptom: Symptom) -> Incident | None:
        if (result := self._leader.poll_round()) is None:
            return None
        # The missing node may be in a phase with a long timeout, and may answer the next round.
        if result.outage_s is not None and result.outage_s < _OUTAGE_GRACE_S:
            self._leader.finish_round()
            return None
        may_wait = self._session.node.is_running and not self._session.fault_round
        if may_wait and needs_another_look(faults_in(result.diagnosis), result.snapshot):
            self._leader.schedule_round_within(_LOOK_AGAIN_S)
            self._leader.finish_round()
            return None
        self._leader.schedule_round_within(next_change_s(result.diagnosis))
        self.result = result
        return Incident(result.snapshot, result.diagnosis)

    def sample_speed(self) -> None:
        """Runs the surveys. Each node reports its own slowdowns."""
        session = self._session
        if session.membership.leader or session.open_round:
            return
        window = window_s(min(session.node.stall_after_s, SHORTEST_DEFAULT_STALL_S))
        if (diagnosis := self._survey_leader.poll(window / 2)) is None:
            return
        if straggler := self._stragglers.observe(diagnosis, session.clock.monotonic(), window):
            self._say(straggler_message(straggler))
        wrong_results = (f for f in faults_in(diagnosis) if f.kind == "mismatch" and not blocks_job(f))
        session.is_round_wanted |= bool(self._faults.unreported(wrong_results))

    def restart_clock(self) -> None:
        self.result = None  # its waits were measured across the jump

    def has_recovered(self, fault: OpenFault) -> bool:
        leader_state = self._session.membership.leader
        return follower.has_recovered(self._session, leader_state) if leader_state else self._leader.has_recovered()
