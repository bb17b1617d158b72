"""When a node polls the exchange and ticks faster than usual."""

from contextlib import closing

import pytest
from support.fake_clock import FakeClock
from support.simulated_cluster import SimulatedCluster

from hangdoctor.cluster.messages import STOPPED, NodeStatus


@pytest.mark.parametrize(
    ("number", "standstill", "polls", "ticks_faster"),
    [(0, (7,), 2, False), (1, (7,), 1, False), (1, (STOPPED, 7), 2, True)],
    ids=["leader waits", "follower waits", "follower has a stopped rank"],
)
def test_node_hurries_only_when_a_round_may_follow(tmp_path, number, standstill, polls, ticks_faster):
    with closing(SimulatedCluster(tmp_path)) as cluster:
        node = cluster.launch("absent", dp=3)[number]
        session, usual_s = node.session, node.session.rendezvous.period_s
        session.clock = clock = FakeClock()

        def rates():
            session.publish()
            return session.bus.period_s, session.expects_message

        assert rates() == (usual_s, False)
        node.status = NodeStatus(standstill=standstill)
        assert rates() == (usual_s / polls, ticks_faster)
        clock.sleep(10)
        assert rates() == (usual_s, False)
