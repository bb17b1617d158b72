"""Whom a node follows as others come and go. The exchange is a real directory; the ranks are simulated."""

import time

import pytest
from msgspec.structs import replace
from support.jobs import wait_for
from support.simulator import Plan, simulate, split

from hangdoctor.coordinator.incident import Joined, Told
from hangdoctor.coordinator.nodes import mailroom, team
from hangdoctor.coordinator.nodes.meeting import Site, Venue, find_venue
from hangdoctor.coordinator.nodes.messages import Alarm, Standing
from hangdoctor.coordinator.settings import Settings
from hangdoctor.model.exchange import Meeting
from hangdoctor.model.snapshot import Process, Snapshot

JOB = "0" * 24


class Share:
    stall_after_s, ended_s, is_running, state = 2.0, None, True, None

    def __init__(self, part, is_starting):
        self.part, self.standing, self._began_ns = part, Standing(), time.time_ns()
        ranks, size = tuple(rank.rank for rank in part.ranks), max((r.world_size for r in part.ranks), default=0)
        self._site = Site({"MASTER_ADDR": "127.0.0.1"}, ranks, size, "", 0, self._began_ns, is_starting)

    @property
    def site(self):
        return self._site._replace(age_s=(time.time_ns() - self._began_ns) / 1e9)

    def collect(self):
        return replace(self.part)

    def is_news(self, diagnosis):
        return diagnosis.state in ("hung", "failed")

    def note(self, diagnosis):
        self.state = diagnosis and diagnosis.state

    def end(self, standing):
        self.standing, self.ended_s, self.is_running = standing, time.monotonic(), False


class Nodes:
    def __init__(self, folder):
        self.folder, self.news, self.paused = folder, {}, set()

    def add(self, part, is_starting=False):
        share = Share(part, is_starting)
        venue = Venue("file", Meeting(str(self.folder), JOB, 0 in share.site.ranks), JOB, b"s" * 16, 0.1)
        self.news[node := team.Team(venue, share)] = []
        return node

    def launch(self, fault, dp=2):
        snapshot, self.culprit = simulate(Plan(tp=1, pp=1, dp=dp, steps=6, fault=fault, seed=3))
        nodes = [self.add(part) for part in sorted(split(snapshot, 1, 0, 0), key=lambda part: part.ranks[0].rank)]
        self.until(lambda: len(nodes[0]._roster.present) >= dp - 1)
        return nodes

    def tick(self):
        for node in (node for node in self.news if not node.is_done and node not in self.paused):
            for event in node.tick():
                if isinstance(event, Joined):
                    node.announce(event.incident, "", None)
                self.news[node].append(event)

    def until(self, condition):
        wait_for(lambda: self.tick() or condition())

    def kinds(self, node):
        return [type(event) for event in self.news[node]]


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    monkeypatch.setattr(team, "LocalShare", lambda share: share)
    yield (nodes := Nodes(tmp_path))
    for node in nodes.news:
        node.close()


def test_driver_is_told_of_each_launch_and_of_no_recovery(nodes):
    driver = nodes.add(Snapshot([Process(7, 1, "head", role="engine")]))
    for count in (1, 2):
        first, second = nodes.launch("absent")
        nodes.until(lambda first=first: len(first._roster.present) == 2)
        second.share.standing = Standing(Alarm.FAULT)
        nodes.until(lambda count=count: len(nodes.news[driver]) == count)
        for node in (first, second):
            node.share.end(Standing(has_ended=True))
        calm_s = time.monotonic() + 3
        nodes.until(lambda first=first, calm_s=calm_s: first.is_done and time.monotonic() > calm_s)
    assert nodes.kinds(driver) == [Told, Told]


def test_node_that_has_judged_alone_hears_the_leaders_verdict(nodes, monkeypatch):
    monkeypatch.setattr(team, "_OUTAGE_S", 0)
    monkeypatch.setattr(mailroom, "_STALE_S", 2)
    first, waiter, third = nodes.launch("absent", dp=3)
    assert nodes.culprit != 1
    nodes.until(lambda: len(waiter._doors._answered) == 2)
    nodes.paused = {first, third}
    nodes.until(lambda: not waiter._roster.present)
    waiter.share.standing = Standing(Alarm.FAULT)
    nodes.until(lambda: nodes.kinds(waiter) == [Joined])
    assert "could not be heard" in waiter.objection_to_killing
    nodes.paused = set()
    nodes.until(lambda: nodes.kinds(waiter) == [Joined, Told])
    assert nodes.news[waiter][1].diagnosis.findings[0].culprits == [nodes.culprit] and not waiter.objection_to_killing


def test_failure_after_the_work_is_done_holds_no_exit(nodes, monkeypatch):
    monkeypatch.setattr(team, "_LINGER_S", 1000)
    first, second = nodes.launch(None)
    first.share.end(Standing(has_ended=True))
    second.share.end(Standing(Alarm.DOUBT, (1,), has_ended=True))
    assert second.holds_exit
    nodes.until(lambda: first.is_done and second.is_done)
    assert not nodes.news[first] and not nodes.news[second]


def test_pod_that_restarts_by_itself_waits_for_the_next_attempt(nodes):
    first, lost = nodes.launch(None)
    lost.close()
    restarted = nodes.add(lost.share.part, is_starting=True)
    nodes.until(lambda: len(first._roster._summaries) == 2)
    assert list(first._roster.peers) == [lost._mailroom.sender]
    first.close()
    again = nodes.add(first.share.part)
    nodes.until(lambda: list(again._roster.peers) == [restarted._mailroom.sender])


def test_directory_that_a_plugin_names_is_joined_by_a_node_with_no_ranks():
    driver = Site({}, (), 0, "", 10)
    assert find_venue(driver, Settings(join="file:///shared", job_id="a")).meeting.place == "/shared"
    assert find_venue(driver, Settings(join="/shared", job_id="a")) is None
