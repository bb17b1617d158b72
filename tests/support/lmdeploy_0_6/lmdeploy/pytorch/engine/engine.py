import asyncio
import itertools
from types import SimpleNamespace

import torch

from .model_agent import BaseModelAgent, TPModelAgent
from .request import RequestManager, RequestType, Response, ResponseType


class Engine:
    """`model` is called on every rank with the step's inputs. A request asks for a number of `tokens`."""

    def __init__(self, model, tp=1):
        self.model_agent = TPModelAgent(model, tp) if tp > 1 else BaseModelAgent(model)
        self.req_manager, self.running = RequestManager(), {}
        self.sender = self.req_manager.sender
        self._task = self.req_manager.event_loop.create_task(self._async_loop())

    def _answer(self, request, kind, data=None):
        self.req_manager.response(Response(kind, request.sender_id, request.req_id, data))

    def _admit(self, request):
        if request.type != RequestType.ADD_MESSAGE:
            self.running.pop(request.data["session_id"], None)  # its caller is not told
        elif request.data["tokens"]:
            self.running[request.data["session_id"]] = request
        else:
            self._answer(request, ResponseType.SESSION_NOT_EXIST)

    async def _async_loop(self):
        for step in itertools.count():
            while self.req_manager.requests or not self.running:
                if self.req_manager.requests:
                    self._admit(self.req_manager.requests.pop(0))
                else:
                    await asyncio.sleep(0.01)
            ones = torch.ones(len(self.running))
            inputs = SimpleNamespace(input_ids=ones, seq_length=ones, is_decoding=step > 0, step=step)
            await self.model_agent.async_forward(inputs)
            for session, request in list(self.running.items()):
                request.data["tokens"] -= 1
                kind = ResponseType.SUCCESS if request.data["tokens"] else ResponseType.FINISH
                self._answer(request, kind, {"token_ids": [7]})
                if kind == ResponseType.FINISH:
                    del self.running[session]

    def generate(self, session_id, tokens):
        req_id = self.sender.send_async(RequestType.ADD_MESSAGE, {"session_id": session_id, "tokens": tokens})
        while (response := self.sender.recv(req_id)).type == ResponseType.SUCCESS:
            yield response
