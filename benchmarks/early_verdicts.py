"""Seconds from a fault to its bundle at default settings, on four ranks, and as a share of the default threshold.

python benchmarks/early_verdicts.py [ROUNDS] [PART_OF_A_NAME...]

It then runs healthy twins, which pause for 6 to 12 s in the same ways, and fails if one is reported. Every rank has a
thread that logs. Nodes are several `hangdoctor run` on this machine, which meet over loopback.
"""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
from time_to_verdict import start_nodes

from hangdoctor.model.snapshot import SHORTEST_DEFAULT_STALL_S


class Case(NamedTuple):
    kind: str
    code: str
    """What rank 2 does in one step."""
    setup: str = ""
    layout: tuple[int, ...] = (4,)


CYCLE, STOP = "dist.all_reduce(torch.ones(4), group=other)", "os.kill(os.getpid(), signal.SIGSTOP)"
UNKNOWN_THREAD = "start(poll, lambda: False, print)"
APART = (2, 1, 1)
FAULTS = {
    "wait cycle": Case("deadlock", CYCLE),
    "wait cycle, with a thread that polls": Case("deadlock", CYCLE, UNKNOWN_THREAD),
    "stopped rank": Case("frozen", STOP),
    "long sleep, with a thread that polls": Case("absent", "time.sleep(3600)", UNKNOWN_THREAD),
    "native mutex, with a thread that polls": Case("absent", "lock_mutex(); lock_mutex()", UNKNOWN_THREAD),
    "event that nobody sets": Case("absent", "event.wait()"),
    "queue that nobody fills": Case("absent", "queue.Queue().get()"),
    "lock taken twice": Case("absent", "lock.acquire(); lock.acquire()"),
    "join of a thread that never ends": Case("absent", "logger.join()"),
    "socket that nobody writes to": Case("absent", "pair[0].recv(1)"),
    "pipe that nobody writes to": Case("absent", "os.read(pipe[0], 1)"),
    "child that sleeps": Case("absent", "subprocess.run('sleep 100; true', shell=True, capture_output=True)"),
    "child that fills its pipe": Case("absent", "subprocess.Popen(['yes'], stdout=subprocess.PIPE).wait()"),
    "stopped child": Case("absent", "subprocess.run('kill -STOP $$', shell=True)"),
    "event, with a thread that polls": Case("absent", "event.wait()", UNKNOWN_THREAD),
    "wait cycle, on two nodes": Case("deadlock", CYCLE, layout=(2, 2)),
    "stopped rank, on two nodes": Case("frozen", STOP, layout=(2, 2)),
    "stopped rank, alone on its node": Case("frozen", STOP, layout=APART),
    "long sleep, alone on its node": Case("absent", "time.sleep(3600)", layout=APART),
}
TWINS = {
    "short sleep": "time.sleep(12)",
    "sleep that an alarm ends": "sleep_until_alarm(6)",
    "timed wait": "event.wait(8)",
    "thread that polls, then sets": "fork(after, 7, os.mkdir, 'ready'); event.wait()",
    "thread that sleeps, then writes": "start(after, 7, os.write, pipe[1], b'x'); os.read(pipe[0], 1)",
    "timer that sends": "threading.Timer(7, pair[1].send, [b'x']).start(); pair[0].recv(1)",
    "future": "concurrent.futures.ThreadPoolExecutor().submit(time.sleep, 7).result()",
    "join of a thread that sleeps": "start(nap, 7).join()",
    "barrier with a thread that sleeps": "start(meet, barrier := threading.Barrier(2)); barrier.wait()",
    "lock of a thread that sleeps": "start(hold, lock); time.sleep(0.1); lock.acquire()",
    "native mutex of a thread that sleeps": "start(hold_mutex); time.sleep(0.1); lock_mutex()",
    "lock of another process": "fork(hold, shared := multiprocessing.Lock()); time.sleep(0.5); shared.acquire()",
    "pipe of another process": "fork(after, 7, os.write, pipe[1], b'y'); os.read(pipe[0], 1)",
    "slow child": "subprocess.run('sleep 7; true', shell=True, capture_output=True)",
    "child whose pipe a thread reads late": "child = subprocess.Popen(['seq', '99999'], stdout=subprocess.PIPE); "
    "start(after, 7, child.stdout.read); child.wait()",
    "child with a timeout": "subprocess.run(['timeout', '7', 'sleep', '100'])",
    "child that a timer ends": "threading.Timer(7, (child := subprocess.Popen(['sleep', '100'])).kill).start(); "
    "child.wait()",
    "slow reply": "fork(reply, server := socket.create_server(('127.0.0.1', 0))); "
    "socket.create_connection(server.getsockname()).recv(1)",
    "thread that polls, then breaks a cycle": "fork(after, 7, os.mkdir, 'ready'); dist.recv(torch.ones(1), 1)",
    "new thread that takes over": "start(after, 7, finish); time.sleep(3600)",
}
TWIN_THREADS = {
    "thread that polls, then sets": "start(poll, lambda: os.path.exists('ready'), event.set)",
    "thread that polls, then breaks a cycle": "start(poll, lambda: dist.get_rank() == 1 and os.path.exists('ready'), "
    "lambda: dist.send(torch.ones(1), 2))",
}
JOB = """
import concurrent.futures, contextlib, ctypes, logging, multiprocessing, os, queue, signal, socket, subprocess, sys
import threading, time, torch, torch.distributed as dist

def start(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread

def fork(function, *arguments):
    multiprocessing.get_context("fork").Process(target=function, args=arguments, daemon=True).start()

def log():
    while True:
        logging.info("alive at %s", time.time())
        time.sleep(0.5)

def poll(is_ready, deliver):
    while not is_ready():
        time.sleep(0.1)
    deliver()

def after(seconds, function, *arguments):
    time.sleep(seconds)
    function(*arguments)

def reply(server):
    after(7, server.accept()[0].send, b'x')

def nap(seconds):
    time.sleep(seconds)

def meet(barrier):
    time.sleep(7)
    barrier.wait(60)

def hold(lock):
    with lock:
        time.sleep(7)

def lock_mutex():
    libc.pthread_mutex_lock(mutex)

def hold_mutex():
    lock_mutex()
    after(7, libc.pthread_mutex_unlock, mutex)

def sleep_until_alarm(seconds):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(seconds)
    with contextlib.suppress(KeyboardInterrupt):
        time.sleep(3600)

def steps(count):
    for _ in range(count):
        dist.all_reduce(torch.ones(4))
        dist.all_reduce(torch.ones(4), group=other)

def finish():
    steps(1)
    after(1, os._exit, 0)

signal.alarm(150)
dist.init_process_group("gloo")
other, pair, pipe, event, lock = dist.new_group(), socket.socketpair(), os.pipe(), threading.Event(), threading.Lock()
libc, mutex, logger = ctypes.CDLL(None), ctypes.create_string_buffer(64), start(log)
{setup}
steps(100)
time.sleep({settle_s})
for step in range(601):
    if (dist.get_rank(), step) == (2, 600):
        print(time.time(), flush=True)
        {code}
    steps(1)
after(1, os._exit, 0)
"""


@contextlib.contextmanager
def running(case: Case) -> Iterator[tuple[Path, float, list[subprocess.Popen[bytes]]]]:
    """Yields the folder for bundles, the time at which rank 2 ran the case's code, and the nodes."""
    with tempfile.TemporaryDirectory() as folder:
        settle_s = 10 if case.layout[1:] else 0  # for the nodes to find each other
        Path(folder, "job.py").write_text(JOB.format(code=case.code, setup=case.setup, settle_s=settle_s))
        nodes = start_nodes(folder, case.layout, ["job.py"])
        output = nodes[bool(case.layout[1:])].stdout
        assert output
        try:
            yield Path(folder, "hangdoctor-out"), float(output.readline()), nodes
        finally:
            for node in (node for node in nodes if node.poll() is None):
                for process in [root := psutil.Process(node.pid), *root.children(recursive=True)]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                node.wait()


def measure(case: Case) -> float:
    with running(case) as (out, hung_at, _):
        while not (bundles := list(out.glob("*.zip"))) and time.time() < hung_at + 60:
            time.sleep(0.05)
        took_s = time.time() - hung_at
        with zipfile.ZipFile(min(bundles, key=lambda path: len(path.name))) as archive:
            finding = json.loads(archive.read("diagnosis.json"))["findings"][0]
        assert (finding["kind"], finding["culprits"]) == (case.kind, [2]), finding
        return took_s


def is_left_alone(case: Case) -> bool:
    with running(case) as (out, paused_at, (node,)):
        assert node.wait() == 0 and time.time() > paused_at + 6, "the twin did not pause and go on"
        return not list(out.glob("*.zip"))


def main(rounds: str = "3", *chosen: str) -> bool:
    def is_chosen(name: str) -> bool:
        return not chosen or any(part in name for part in chosen)

    for name in filter(is_chosen, FAULTS):
        times = [measure(FAULTS[name]) for _ in range(int(rounds))]
        median, spread = statistics.median(times), f"{min(times):.1f}-{max(times):.1f}"
        print(f"{name}: {median:.1f} s ({spread}), {median / SHORTEST_DEFAULT_STALL_S:.2f} thresholds", flush=True)
    has_false_alarm = False
    for name in (name for name in TWINS if is_chosen(f"healthy {name}")):
        has_false_alarm |= (is_reported := not is_left_alone(Case("", TWINS[name], TWIN_THREADS.get(name, ""))))
        print(f"healthy {name}: {'REPORTED' if is_reported else 'not reported'}", flush=True)
    return has_false_alarm


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
