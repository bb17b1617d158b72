"""Rank 0 blocks on its queue when idle, and the rest in its broadcast, which is a file for each pass."""

import json
import os
import queue
import time
from pathlib import Path


class ExecutorRequestQueue:
    passes = 0

    def __init__(self, rank):
        self.rank, self.request_queue, self.waiting_queue, self.control_requests = rank, queue.Queue(), [], []

    def _get_from_request_queue(self, is_idle):
        return [self.request_queue.get()] if is_idle or not self.request_queue.empty() else []

    def _broadcast_new_requests(self, new_requests):
        ExecutorRequestQueue.passes += 1
        message = Path(f"pass-{self.passes}")
        if self.rank == 0:
            Path("pass").write_text(json.dumps(new_requests))
            os.rename("pass", message)
        while not message.exists():
            time.sleep(0.01)
        return json.loads(message.read_text())

    def fetch_new_requests(self, activate_requests):
        is_idle = not activate_requests and not self.waiting_queue
        return self._broadcast_new_requests(self._get_from_request_queue(is_idle) if self.rank == 0 else None)
