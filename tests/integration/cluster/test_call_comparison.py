"""Digests that differ between nodes, with a real exchange and simulated call logs."""

from contextlib import closing

import pytest
from support.simulated_cluster import SimulatedCluster
from support.simulator import split
from support.small_jobs import job, rank

from hangdoctor.cluster.messages import NodeStatus
from hangdoctor.model.call_log import CallRange, Digest
from hangdoctor.model.operations import Operation

GROUP, POSITION = 78, 9


class Logs:
    def __init__(self, reduce_op):
        calls = [Operation("all_reduce", 1, None, "finished", 0, reduce_op=name) for name in ("SUM", reduce_op)]
        self.range, self.reads, self.kept = CallRange(calls, {n: int(n == 4) for n in range(1, POSITION + 1)}), 0, []

    def hold(self, key):
        pass

    def read_range(self, key, pid, first, last):
        self.reads += 1
        return self.range

    def keep(self, key, position):
        self.kept.append((key, position))


@pytest.mark.parametrize(("reduce_op", "rounds", "kept"), [("MAX", 1, [(GROUP, 4)]), ("SUM", 0, [])])
def test_round_follows_only_if_the_calls_differ_too(tmp_path, reduce_op, rounds, kept):
    parts = split(job(*(rank(number, ["all_reduce"] * 20) for number in range(4))), 1, 0)
    with closing(SimulatedCluster(tmp_path)) as cluster:
        nodes = [cluster.add(part) for part in sorted(parts, key=lambda part: part.ranks[0].rank)]
        leader = nodes[0].session
        cluster.until(lambda: len(leader.membership.present) == 3)
        for number, node in enumerate(nodes):
            node.call_logs = Logs(reduce_op if number == 2 else "SUM")
            node.digests = (Digest(GROUP, 100, POSITION, bytes([number == 2]) * 8),)
        cluster.until(lambda: nodes[2].call_logs.reads and not leader.range_request and not leader.difference)
        assert leader.finished_round == rounds and all(node.call_logs.kept == kept for node in nodes)
        assert not nodes[1].call_logs.reads and not nodes[3].call_logs.reads
        for node in nodes:
            node.end(NodeStatus(has_ended=True))
        cluster.until(lambda: all(node.session.is_closed for node in nodes))
