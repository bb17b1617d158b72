"""What the agent costs a healthy job: each workload with it and without it, in alternating rounds.

python benchmarks/overhead.py
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

ROUNDS = 5
RANKS = 2


def time_per_call(step: Callable[[], object], calls: int) -> float:
    """The median of 21 batches."""
    batches = []
    for _ in range(21):
        start = time.perf_counter()
        for _ in range(calls):
            step()
        batches.append((time.perf_counter() - start) / calls)
    return statistics.median(batches)


def caught_exception() -> None:
    try:
        {}["missing"]
    except KeyError:
        return


def run_rank(rank: int, store: str) -> None:
    import torch
    import torch.distributed as dist
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    idle, small, batch = dist.new_group(backend="fake"), torch.zeros(16), torch.ones(64, 512)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in "abcd")))
    times = {
        "all_reduce that does nothing": time_per_call(lambda: dist.all_reduce(small, group=idle), 2000),
        "gloo all_reduce, 64 bytes": time_per_call(lambda: dist.all_reduce(small), 50),
        "DDP step, 1M parameters": time_per_call(lambda: model(batch).sum().backward(), 5),
        "caught exception": time_per_call(caught_exception, 20_000),
    }
    if rank == 0:
        print(json.dumps(times))
    dist.destroy_process_group()


def run_round(watched: bool) -> dict[str, float]:
    environment = {**os.environ, "HANGDOCTOR": str(int(watched)), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        commands = ([sys.executable, __file__, str(rank), f"{folder}/store"] for rank in range(RANKS))
        ranks = [running.enter_context(subprocess.Popen(c, env=environment, stdout=subprocess.PIPE)) for c in commands]
        times: dict[str, float] = json.loads(ranks[0].communicate()[0])
    return times


def main() -> None:
    rounds = [(run_round(False), run_round(True)) for _ in range(ROUNDS)]
    print(f"{'workload':32}{'plain, us':>12}{'watched, us':>13}  ratio (lowest to highest)")
    for name in rounds[0][0]:
        plain, watched = (statistics.median(pair[side][name] for pair in rounds) * 1e6 for side in (0, 1))
        ratios = sorted(pair[1][name] / pair[0][name] for pair in rounds)
        spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"{name:32}{plain:12.2f}{watched:13.2f}  {spread}")


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2]) if sys.argv[1:] else main()
