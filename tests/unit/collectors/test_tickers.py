"""Which threads only log or send heartbeats, by their source code."""

import os
import textwrap

import pytest
from support.small_jobs import STDLIB

from hangdoctor.collectors.stacks.tickers import only_ticks
from hangdoctor.model.code import Frame, Stack

SOURCE = """\
def tick(callback):
    while not stop.wait(1):
{}

def report():
    print("step", step, file=sys.stderr)

def deliver():
    results.put(1)

def the_lock():
    return lock

@locked
def decorated():
    pass
"""
STARTED = (Frame(f"{STDLIB}/threading.py", 1, "run"), Frame(f"{STDLIB}/threading.py", 2, "_bootstrap"))


def is_ticker(folder, body, line=2, callers=STARTED):
    (path := folder / "job.py").write_text(SOURCE.format(textwrap.indent(body, " " * 8)))
    return only_ticks(os.getpid(), Stack(2, (Frame(str(path), line, "tick"), *callers)))


@pytest.mark.parametrize(
    "body",
    [
        "self._logger.info('%d MB', torch.cuda.memory_allocated())",
        "Path('alive').touch()",
        "with open('alive', 'w') as file:\n    file.write(str(time.time()))",
        "requests.post(url, json={'step': step})",
        "report()",
    ],
)
def test_thread_that_only_ticks(tmp_path, body):
    assert is_ticker(tmp_path, body)


@pytest.mark.parametrize(
    "body",
    [
        "if os.path.exists('ready'):\n    event.set()",
        "dist.all_reduce(ones)",
        "with lock:\n    time.sleep(8)",
        "with the_lock():\n    time.sleep(8)",
        "for _ in deliveries:\n    pass",
        "print('done', file=pipe)",
        "pipe.write('done')",
        "barrier.wait()",
        "deliver()",
        "decorated()",
        "callback()",
        "self.report()",
    ],
)
def test_thread_that_may_wake_another(tmp_path, body):
    assert not is_ticker(tmp_path, body)


def test_thread_in_the_middle_of_a_tick_may_hold_a_lock(tmp_path):
    assert not is_ticker(tmp_path, "report()", line=3)


def test_task_of_a_pool_completes_its_future(tmp_path):
    in_pool = (Frame(f"{STDLIB}/concurrent/futures/thread.py", 1, "run"), *STARTED)
    assert not is_ticker(tmp_path, "report()", callers=in_pool)
