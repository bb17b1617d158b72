"""For test jobs that issue collectives from C++, which only torch's Flight Recorder sees."""

import time

import torch
import torch.distributed as dist

from hangdoctor.agent import _core
from hangdoctor.journal import layout
from support.journal_damage import OwnJournal


def wait_until_recorder_is_copied():
    while not _core.recorder_copy_is_live():
        time.sleep(0.05)
    OwnJournal().wait_for_heartbeats(3)


def overwrite_recorder_ring():
    """Each rank calls in a group of its own, which takes little time."""
    alone, _ = dist.new_subgroups(1)
    for _ in range(2):
        wait_until_recorder_is_copied()
        for _ in range(layout.RECORDER_RING.slots // 2):
            alone.allreduce([torch.ones(1)]).wait()
    wait_until_recorder_is_copied()
