"""How long after the stall threshold a real two-node torchrun job gets its verdict. Needs root, ip and nft.

python benchmarks/many_nodes.py
"""

import ctypes
import os
import sys
import tempfile
import time
from pathlib import Path

TESTS = str(Path(__file__).parents[1] / "tests")
sys.path.insert(0, TESTS)
from support.cluster import Cluster  # noqa: E402
from support.jobs import end_descendants  # noqa: E402
from support.node_faults import crashes_and_then_hangs, last_rank_stays_away, steady  # noqa: E402

STALL_AFTER_S = 5
PR_SET_CHILD_SUBREAPER = 36


def restart(cluster: Cluster) -> None:
    cluster.go().wait_for(lambda: sum(node.stdout.count("ready") for node in cluster.nodes) == 6)
    cluster.diagnosis()
    (cluster.settle().folder / "go-again").touch()


# The job, its fault, and which node's which bundle has the verdict.
SCENARIOS = {
    "culprit on the second node": (last_rank_stays_away, Cluster.go, 0, 0),
    "second node killed": (steady, lambda cluster: cluster.nodes[1].kill(), 0, 0),
    "joining node killed": (steady, lambda cluster: cluster.nodes[0].kill(), 1, 0),
    "partition": (steady, lambda cluster: cluster.nodes[1].cut_off(), 0, 0),
    "hang after an elastic restart": (crashes_and_then_hangs, restart, 0, 1),
}


def measure(name: str, join: str, folder: Path) -> str:
    job, fault, node, bundle = SCENARIOS[name]
    os.environ.update(HANGDOCTOR_TMPDIR=str(folder / "journals"), PYTHONPATH=TESTS, OMP_NUM_THREADS="1")
    (folder / "journals").mkdir()
    cluster = Cluster(folder).start(job, join, stall_after=STALL_AFTER_S, restarts=bundle, init=not bundle).settle()
    fault(cluster)
    began = time.monotonic()
    cluster.wait_for(lambda: cluster.nodes[node].bundles[bundle:])
    seconds, (finding,) = time.monotonic() - began, cluster.diagnosis(node, bundle).findings
    return f"{seconds:5.1f} s, {seconds / STALL_AFTER_S:.2f} times the threshold  {finding.kind} {finding.culprits}"


def main() -> None:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for name in SCENARIOS:
        for join in ("store", "directory"):
            with tempfile.TemporaryDirectory() as folder:
                try:
                    print(f"{name:30} {join:10} {measure(name, join, Path(folder))}", flush=True)
                finally:
                    end_descendants()


if __name__ == "__main__":
    main()
