import asyncio
from types import SimpleNamespace


class RequestSender:
    def __init__(self, loop):
        self._loop = loop

    def send(self, tokens):
        sequence = SimpleNamespace(left=tokens, is_new=True, unread=[], event=asyncio.Event())
        self._loop.scheduler.sessions[id(sequence)] = sequence
        self._loop.has_runable_event.set()
        return sequence

    async def async_recv(self, resp, wait_main=False):
        await resp.event.wait()
        resp.event.clear()
        tokens, resp.unread = resp.unread, []
        return tokens

    def end(self, sequence):
        self._loop.scheduler.end_session(id(sequence))


class RequestManager:
    def run_until_complete(self, future):
        raise NotImplementedError
