"""When a node polls the exchange and ticks faster than usual."""

from contextlib import closing

import pytest
from support.fake_clock import FakeClock
from support.simulated_cluster import SimulatedCluster

from hangdoctor.cluster.messages import STOPPED, NodeStatus


@pytest.mark.parametrize(("standstill", "ticks_faster"), [((7,), False), ((STOPPED, 7), True)])
def test_node_hurries_only_at_the_start_of_a_standstill(tmp_path, standstill, ticks_faster):
    with closing(SimulatedCluster(tmp_path)) as cluster:
        _, node = cluster.launch("absent")
        session, usual_s = node.session, node.session.rendezvous.period_s
        session.clock = clock = FakeClock()

        def rates():
            session.publish()
            return session.bus.period_s, session.expects_message

        assert rates() == (usual_s, False)
        node.status = NodeStatus(standstill=standstill)
        assert rates() == (usual_s / 2, ticks_faster)
        clock.sleep(10)
        assert rates() == (usual_s, False)
