import asyncio
import atexit
import multiprocessing
import os
import signal

import torch.distributed as dist


def model_forward(model, inputs, cache_engine=None, world_size=1, stream=None):
    model(inputs)


def _tp_model_loop(rank, model, world_size, barrier):
    while True:
        barrier.wait()  # follower's barrier
        dist.broadcast_object_list(box := [None])
        model_forward(model, box[0])


def _join(rank, world_size):
    store = f"file://{os.path.abspath('store')}"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world_size)


def _start_tp_process(rank, world_size, func, kwargs):
    signal.alarm(150)
    _join(rank, world_size)
    func(rank, **kwargs)


def _exit_handler(agent):
    pass


class BaseModelAgent:
    def __init__(self, model):
        self.model = model

    async def async_forward(self, inputs, swap_in_map=None, swap_out_map=None):
        model_forward(self.model, inputs)
        await asyncio.sleep(0)


class TPModelAgent:
    def __init__(self, model, world_size):
        self.model, self.mp_ctx = model, multiprocessing.get_context("spawn")
        self.mp_bar = self.mp_ctx.Barrier(world_size)
        self._start_sub_process(world_size=world_size, barrier=self.mp_bar)

    def _start_sub_process(self, world_size, barrier):
        kwargs = {"model": self.model, "world_size": world_size, "barrier": barrier}
        for rank in range(1, world_size):
            arguments = rank, world_size, _tp_model_loop, kwargs
            self.mp_ctx.Process(target=_start_tp_process, args=arguments, daemon=True).start()
        _join(0, world_size)
        atexit.register(_exit_handler, self)

    async def async_forward(self, inputs, swap_in_map=None, swap_out_map=None):
        self.mp_bar.wait()
        dist.broadcast_object_list([inputs])
        model_forward(self.model, inputs)
        await asyncio.sleep(0)
