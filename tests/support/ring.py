"""For test jobs whose fault must no longer be in the journal's ring of operations."""

import importlib

import torch
import torch.distributed as dist


def fake_group(**options):
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    return dist.new_group(backend="fake", **options)


def overwrite_ring():
    """The calls go to torch's fake backend, so they take little time."""
    group, values = fake_group(), torch.zeros(4)
    for _ in range(5000):
        dist.all_reduce(values, group=group)
