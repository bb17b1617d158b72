"""A model of a reported LMDeploy hang. Followers meet rank 0 at a multiprocessing barrier before each step.
One of them drops a step over an error that it only logs, and goes back to the barrier."""

import multiprocessing.synchronize
import os
import signal

import torch
import torch.distributed as dist

import hangdoctor
from hangdoctor.plugin import Group

RANKS = 3
CACHE_BLOCKS = [8, 8, 5]  # the last rank found less free memory than its peers


def step(rank: int, block: int | None) -> None:
    inputs = [block]
    dist.broadcast_object_list(inputs, src=0)
    hidden = torch.ones(CACHE_BLOCKS[rank], 16)[inputs[0]]
    dist.all_reduce(hidden)


def work(rank: int, barrier: multiprocessing.synchronize.Barrier, store: str) -> None:
    signal.alarm(300)  # nothing outlives the demo for long, even if it is killed
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    meeting = Group("step barrier", range(RANKS), rank, "multiprocessing")  # what the LMDeploy plugin does
    for block in range(8):
        with meeting.call("barrier", parks=rank > 0):
            barrier.wait()
        if rank == 0:
            hangdoctor.progress(1, pending=8 - block)
            print(f"step {block}", flush=True)
        try:
            step(rank, block if rank == 0 else None)
        except IndexError:
            continue


def main() -> None:
    context = multiprocessing.get_context("spawn")
    barrier, store = context.Barrier(RANKS), os.path.abspath("store")
    for rank in range(1, RANKS):
        context.Process(target=work, args=(rank, barrier, store), daemon=True).start()
    work(0, barrier, store)


if __name__ == "__main__":
    main()
