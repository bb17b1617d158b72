import asyncio
import enum
import itertools
from collections import namedtuple

RequestType = enum.Enum("RequestType", "ADD_MESSAGE STOP_SESSION END_SESSION")
ResponseType = enum.Enum("ResponseType", "SUCCESS FINISH SESSION_NOT_EXIST")
Request = namedtuple("Request", "type sender_id req_id data")
Response = namedtuple("Response", "type sender_id req_id data")


class RequestSender:
    def __init__(self, manager):
        self.sender_id, self.manager, self.inbox, self._ids = 0, manager, [], itertools.count()

    def is_thread_safe(self):
        return False

    def _gather_request(self, req_types, data):
        requests = [Request(kind, 0, next(self._ids), facts) for kind, facts in zip(req_types, data, strict=True)]
        return [request.req_id for request in requests], requests

    def send_async(self, req_type, data):
        ids, requests = self._gather_request([req_type], [data])
        self.manager.requests += requests
        return ids[0]

    async def async_recv(self, req_id):
        while not (found := [response for response in self.inbox if response.req_id == req_id]):
            await asyncio.sleep(0)
        self.inbox.remove(found[0])
        return found[0]

    async def async_recv_any(self):
        raise NotImplementedError

    def recv(self, req_id):
        return self.manager.run_until_complete(self.async_recv(req_id))


class RequestManager:
    def __init__(self, thread_safe=False):
        self.requests, self.sender, self.event_loop = [], RequestSender(self), asyncio.new_event_loop()

    def is_thread_safe(self):
        return False

    def response(self, resp):
        self.sender.inbox.append(resp)

    def run_until_complete(self, future):
        return self.event_loop.run_until_complete(future)
