import asyncio

from ..paging.scheduler import Scheduler
from .engine_loop import EngineLoop
from .request import RequestSender


class Engine:
    """`device` is awaited once a step."""

    def __init__(self, device):
        self._loop = EngineLoop(Scheduler(), device)
        self._task = asyncio.create_task(self._loop.main_loop())

    def create_instance(self):
        return RequestSender(self._loop)

    def update_params(self, request):
        request()

    sleep = wakeup = update_params
    init_weights_update_group = update_weights_from_distributed = update_weights_from_ipc = update_params
