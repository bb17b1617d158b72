"""Jobs for a cluster, and the faults that the tests and the benchmark bring on them."""

import os
import time

import torch
import torch.distributed as dist

from support.in_job import ready


def steps_until_go(rank):
    ready(rank)
    told = torch.zeros(1)
    while not told:
        told += os.path.exists("../go")
        dist.all_reduce(told)
        time.sleep(0.1)


def steady(rank):
    ready(rank)
    while True:
        dist.all_reduce(torch.ones(4))
        time.sleep(0.1)


def last_rank_stays_away(rank):
    steps_until_go(rank)
    if rank == dist.get_world_size() - 1:
        time.sleep(1000)  # culprit
    dist.all_reduce(torch.ones(4))


def crashes_and_then_hangs(rank):
    """The first attempt loses rank 2, and in the second rank 1 stays away."""
    attempt = f"../rank-{rank}-began"
    is_first = not os.path.exists(attempt)
    open(attempt, "w").close()
    # torchrun keeps its store over a restart, with the addresses of the ranks that are gone.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    world_size = int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", store=dist.PrefixStore(str(is_first), store), rank=rank, world_size=world_size)
    ready(rank)
    told = torch.zeros(1)
    while not told:
        told += os.path.exists("../go" if is_first else "../go-again")
        dist.all_reduce(told)
        time.sleep(0.1)
    if is_first and rank == 2:
        raise ValueError("a bad batch")
    if not is_first and rank == 1:
        time.sleep(1000)  # culprit
    dist.all_reduce(torch.ones(4))
