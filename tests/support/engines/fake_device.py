"""A device's collectives, through files: a call only enqueues, and the host waits later."""

import os
import time


def _issued(rank):
    return os.path.getsize(f"device-{rank}") if os.path.exists(f"device-{rank}") else 0


def enqueue(rank):
    with open(f"device-{rank}", "a") as file:
        file.write(".")


def synchronize(rank, ranks):
    while any(_issued(peer) < _issued(rank) for peer in ranks):
        time.sleep(0.01)
