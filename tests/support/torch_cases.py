"""Test cases on the helpers that ship in torch's wheel. Only jobs import this, since the helpers set global flags."""

import time

import torch
import torch.distributed as dist
from torch.testing._internal.common_distributed import MultiProcessTestCase, MultiThreadedTestCase


class Threads(MultiThreadedTestCase):
    """Every rank is a thread of one process, on a process group that is written in Python."""

    world_size = 3

    def setUp(self):
        super().setUp()
        self._spawn_threads()

    def test_reductions(self):
        for group in (None, dist.new_group()):
            dist.all_reduce(total := torch.tensor(self.rank), group=group)
            self.assertEqual(total.item(), 3)


class Processes(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def test_rank_1_stays_away(self):
        dist.init_process_group("gloo", f"file://{self.file_name}", rank=self.rank, world_size=self.world_size)
        for step in range(5):
            time.sleep(100 * ((self.rank, step) == (1, 4)))
            dist.all_reduce(torch.ones(1))
