"""Seconds from one mismatched collective in a fast loop to its bundle, at default settings, on three ranks.

python benchmarks/wrong_results.py [ROUNDS [LOOP ...]]

The two nodes are two `hangdoctor run` on this machine, which meet over loopback. torch's fake backend sends nothing, so
its loop is as fast as Python can issue collectives. The NCCL trace comes from the tests' stand-in for NCCL.
"""

import itertools
import json
import random
import statistics
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from time_to_verdict import start_nodes

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import nccl_caller

LAYOUTS = {"one node": (3,), "two nodes": (2, 1)}
LOOPS = {
    "gloo": ("reduce op", "gloo", 50, 0.0),
    "gloo, from C++": ("data type", "gloo", 50, 0.0),
    "gloo, all_to_all": ("splits", "gloo", 50, 0.0),
    "fake, with pauses": ("reduce op", "fake", 1000, 0.02),
    "fake": ("reduce op", "fake", 1000, 0.0),
    "fake, in a batch": ("size in a batch", "fake", 1000, 0.02),
    "NCCL trace": ("traced size", "fake", 100, 0.005),
}
"""What differs, the backend, the calls of a step, and the seconds of sleep after it."""
WAIT_S = 15.0
JOB = """
import ctypes, os, signal, sys, time, torch, torch.distributed as dist, torch.testing._internal.distributed.fake_pg
from torch.distributed import _functional_collectives as functional
signal.alarm(180)
fault, backend, calls_per_step, pause_s, healthy_s = *sys.argv[1:3], int(sys.argv[3]), *map(float, sys.argv[4:])
dist.init_process_group("gloo")
rank, group, values = dist.get_rank(), dist.new_group(backend=backend), torch.zeros(4)
if fault == "traced size":
    execute = ctypes.CDLL("./caller.so").execute
    execute(f"init abc 3 {rank}".encode())

def call(is_wrong=False):
    if fault == "reduce op":
        dist.all_reduce(values, dist.ReduceOp.MAX if is_wrong else dist.ReduceOp.SUM, group)
    elif fault == "data type":
        functional.all_reduce(values.int() if is_wrong else values, "sum", group).wait()
    elif fault == "size in a batch":
        group._start_coalescing(values.device)
        dist.all_reduce(values[: 4 - is_wrong], group=group)
        group._end_coalescing(values.device)
    elif fault == "traced size":
        execute(b"AllReduce 9" if is_wrong else b"AllReduce 8")
    else:
        sent = [1, 1, 2] if is_wrong else [2, 2, 2]
        dist.all_to_all_single(torch.zeros(6), torch.zeros(sum(sent)), [2, 2, 2], sent, group)

def work_until(condition):
    calls, stops = 0, torch.zeros(1)
    while not stops:
        for _ in range(calls_per_step):
            call()
        time.sleep(pause_s)
        calls, stops = calls + calls_per_step, stops + condition()
        dist.all_reduce(stops)
    return calls

began = time.time()
calls = work_until(lambda: time.time() > began + healthy_s)
if rank == 2:
    print(time.time(), calls + 1, calls / (time.time() - began), flush=True)
call(is_wrong=rank == 2)
work_until(lambda: os.path.exists("stop"))
dist.destroy_process_group()  # or gloo may abort at exit, and the other node waits five minutes for this one
"""


def measure(layout: tuple[int, ...], loop: str) -> tuple[float | None, float]:
    """None if the mismatch was missed. Also returns the collectives a second."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(JOB)
        healthy_s = random.uniform(8, 10)  # until the coordinator ticks slowly, and at any phase of that
        if is_traced := loop == "NCCL trace":
            nccl_caller.build(Path(folder))
        script = ["job.py", *map(str, LOOPS[loop]), str(healthy_s)]
        nodes = start_nodes(folder, layout, script, ["--nccl-trace"] if is_traced else [])
        assert nodes[-1].stdout
        wrong_at, position, rate = map(float, nodes[-1].stdout.readline().split())
        while not (bundles := list(Path(folder).glob("hangdoctor-out/*.zip"))) and time.time() < wrong_at + WAIT_S:
            time.sleep(0.05)
        took_s = time.time() - wrong_at
        Path(folder, "stop").touch()
        for node in nodes:
            node.communicate()
        if not bundles:
            return None, rate
        with zipfile.ZipFile(min(bundles, key=lambda path: len(path.name))) as archive:
            finding = json.loads(archive.read("diagnosis.json"))["findings"][0]
        found = finding["kind"], finding["culprits"], finding["operations"][0]["seq"]
        assert found == ("mismatch", [2], position), finding
        return took_s, rate


def main(rounds: str = "5", *loops: str) -> None:
    for (name, layout), loop in itertools.product(LAYOUTS.items(), loops or LOOPS):
        results, rates = zip(*(measure(layout, loop) for _ in range(int(rounds))), strict=True)
        times = list(filter(None, results))
        took = f" in {statistics.median(times):.1f} s ({min(times):.1f}-{max(times):.1f})" if times else ""
        rate = f"{statistics.median(rates):,.0f} collectives a second"
        print(f"{name}, {loop}: found {len(times)} of {rounds}{took}, at {rate}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
