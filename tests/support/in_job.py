"""What test jobs call."""

import os

import torch
import torch.distributed as dist


def steps(count):
    for _ in range(count):
        dist.all_reduce(torch.ones(4))


def ready(rank):
    """In one write, since the ranks share their output."""
    os.write(1, f"ready {rank} {os.getpid()}\n".encode())
