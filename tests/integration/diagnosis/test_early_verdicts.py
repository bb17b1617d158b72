"""Faults that need no threshold, in real processes."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from support.in_job import steps
from support.jobs import wait_for

from hangdoctor.collectors.proc.process_waits import ProcessWaits
from hangdoctor.collectors.proc.procfs import read_stat
from hangdoctor.collectors.proc.sleeps import NO_TIMEOUT_S, Sleep, read_sleep, takes_signals
from hangdoctor.collectors.proc.sock_diag import unix_peer
from hangdoctor.collectors.proc.syscalls import read_call


def test_cycle_is_reported_whatever_the_threshold(start):
    def job(rank):
        other = dist.new_group()
        steps(8)
        dist.all_reduce(torch.ones(1), group=other if rank == 2 else None)

    start(job, 3, run=["--stall-after=3600"]).finding("deadlock", [])


needs_ptrace = pytest.mark.skipif(sys.version_info < (3, 11) or os.geteuid(), reason="needs Python 3.11, and root")
WAITER = """
import ctypes, multiprocessing, os, signal, socket, subprocess, threading, time
event, pipe, pair, mutex = threading.Event(), os.pipe(), socket.socketpair(), ctypes.create_string_buffer(64)
lock_mutex = ctypes.CDLL(None).pthread_mutex_lock
{}
print(flush=True)
{}
"""


def kernel_tells_unix_peers():
    first, second = socket.socketpair()
    with first, second:
        return bool(unix_peer(os.fstat(first.fileno()).st_ino))


@contextlib.contextmanager
def waiting(wait, setup=""):
    """Yields the pid of a process that is asleep in that statement."""
    command = [sys.executable, "-c", WAITER.format(setup, wait)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            process.stdout.readline()
            wait_for(lambda: read_stat(process.pid).state == "S" and read_call(process.pid, process.pid)[0])
            yield process.pid
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@needs_ptrace
@pytest.mark.parametrize(
    ("wait", "sleeps_s", "on_futex"),
    [
        ("time.sleep(3600)", 3600, False),
        ("event.wait()", NO_TIMEOUT_S, True),
        ("event.wait(3600)", 3600, True),
        ("signal.signal(signal.SIGUSR1, print); event.wait()", NO_TIMEOUT_S, True),
        ("lock_mutex(mutex); lock_mutex(mutex)", NO_TIMEOUT_S, True),
    ],
)
def test_time_left_of_a_sleep(wait, sleeps_s, on_futex):
    with waiting(wait) as pid:
        owner = pid * ("mutex" in wait)
        assert read_sleep(pid, pid) == Sleep(pytest.approx(sleeps_s, abs=600), on_futex, mutex_owner=owner)
        assert takes_signals(pid) == ("SIGUSR1" in wait)


@needs_ptrace
@pytest.mark.parametrize(
    ("wait", "sleeps_on"),
    [
        ("os.read(pipe[0], 1)", "read"),
        ("pair[0].recv(1)", "read"),
        ("subprocess.run(['sleep', '3600'])", "child"),
        ("subprocess.run('kill -STOP $$', shell=True)", "child"),
        ("subprocess.Popen(['yes'], stdout=subprocess.PIPE).wait()", "child"),
        ("subprocess.run('sleep 3600; true', shell=True, capture_output=True)", "poll"),
    ],
)
def test_wait_that_no_other_process_can_end(wait, sleeps_on):
    if "pair" in wait and not kernel_tells_unix_peers():
        pytest.skip("the kernel has no sock_diag for Unix sockets")
    with waiting(wait) as pid:
        wait_for(lambda: (sleep := ProcessWaits([pid]).read(pid, pid)).sleeps_s > 600 and sleep.sleeps_on == sleeps_on)


@needs_ptrace
@pytest.mark.parametrize(
    ("setup", "wait"),
    [
        ("lock = multiprocessing.get_context('fork').Lock(); lock.acquire()", "lock.acquire()"),
        ("", "os.read(0, 1)"),
        ("pair[0].settimeout(3600)", "pair[0].recv(1)"),
        ("server = socket.create_server(('127.0.0.1', 0))", "socket.create_connection(server.getsockname()).recv(1)"),
        ("child = subprocess.Popen(['cat'])", "child.wait()"),
        ("child = subprocess.Popen(['timeout', '--foreground', '3000', 'sleep', '3600'])", "child.wait()"),
        ("child = subprocess.Popen(['cat'], stdout=pair[1])", "pair[0].recv(1)"),
        (
            "child = subprocess.Popen(['yes'], stdout=pipe[1]); subprocess.Popen(['sleep', '99'], stdin=pipe[0])",
            "child.wait()",
        ),
    ],
    ids=[
        "shared lock",
        "stdin",
        "timeout",
        "TCP",
        "child that reads",
        "child with a timer",
        "socket of a child",
        "pipe with a reader",
    ],
)
def test_wait_that_may_end_at_any_time(setup, wait):
    with waiting(wait, setup) as pid:
        assert ProcessWaits([pid]).read(pid, pid).sleeps_s == 0


@needs_ptrace
def test_pipe_names_the_rank_that_could_write_to_it():
    with waiting("os.read(0, 1)") as pid:
        assert ProcessWaits([pid, os.getpid()]).read(pid, pid).other_ends == (os.getpid(),)


@needs_ptrace
def test_cycle_is_reported_beside_a_thread_that_logs(start):
    def job(rank):
        def log():
            while True:
                logging.info("alive")
                time.sleep(0.5)

        threading.Thread(target=log, daemon=True).start()
        other = dist.new_group()
        steps(8)
        dist.all_reduce(torch.ones(1), group=other if rank == 2 else None)

    start(job, 3, run=["--stall-after=3600"]).finding("deadlock", [])
