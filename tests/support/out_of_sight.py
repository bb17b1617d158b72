"""Keeps the coordinator from seeing a part of a test job, so that only the call logs can show what happened there."""

import os
import signal
import time

import psutil
import torch
import torch.distributed as dist

from support.jobs import coordinators


def wait_for_file(name):
    stops = torch.zeros(1)
    while not stops:
        stops += os.path.exists(name)
        dist.all_reduce(stops)


def wait_for_coordinator():
    """`run` does not wait for one that is still stopped when the job ends."""
    os.write(1, b"overwritten\n")
    while not os.path.exists("resumed"):
        time.sleep(0.01)


def out_of_sight(job):
    """The coordinator is stopped from before the mismatch until the ring has been overwritten."""
    job.wait_for(lambda: "running" in job.stdout)
    coordinator = job.wait_for(coordinators)[0]
    coordinator.send_signal(signal.SIGSTOP)
    job.wait_for(lambda: coordinator.status() == psutil.STATUS_STOPPED)
    (job.folder / "go").touch()
    job.wait_for(lambda: job.stdout.count("overwritten") >= job.ranks)  # the fake backend does not keep them together
    coordinator.send_signal(signal.SIGCONT)
    (job.folder / "resumed").touch()
    return job
