"""A model of a reported TensorRT-LLM stall under Triton, with no agent. After a while under load, two ranks
wait for each other inside a native all-reduce, and no error appears. Real Triton ranks are C++ throughout."""

import ctypes
import mmap
import os
import signal
import subprocess
import sys
import time

from _triton import Statistics, serve_metrics

RANKS = 2
SEMAPHORE_BYTES = 64
LOST_SIGNAL_AT = 150

libc = ctypes.CDLL(None)


def work(rank: int) -> None:
    with open("signals", "r+b") as file:
        shared = mmap.mmap(file.fileno(), 0)
    signals = [ctypes.byref(ctypes.c_char.from_buffer(shared, peer * SEMAPHORE_BYTES)) for peer in range(RANKS)]
    if rank == 0:
        serve_metrics()
    for step in range(1_000_000):
        time.sleep(0.02)
        if step != LOST_SIGNAL_AT:
            libc.sem_post(signals[1 - rank])
        libc.sem_wait(signals[rank])
        Statistics.iterations, Statistics.active, Statistics.waiting = step, 8, 24


def main() -> None:
    signal.alarm(300)  # nothing outlives the demo for long, even if it is killed
    if "PMI_RANK" in os.environ:
        work(int(os.environ["PMI_RANK"]))
    with open("signals", "wb") as file:
        semaphore = ctypes.create_string_buffer(SEMAPHORE_BYTES)
        libc.sem_init(semaphore, 1, 0)
        file.write(semaphore.raw * RANKS)
    for rank in range(RANKS):  # as mpirun would
        subprocess.Popen([sys.executable, *sys.argv], env={**os.environ, "PMI_RANK": str(rank), "PMI_SIZE": str(RANKS)})
    os.wait()


if __name__ == "__main__":
    main()
