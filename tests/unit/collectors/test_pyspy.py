"""py-spy reads a running thread without a pause, so a read can be incomplete."""

import json
import os
import subprocess

import pytest

from hangdoctor.collectors.stacks import pyspy

CUT, WHOLE = ["<genexpr>"], ["<genexpr>", "main", "<module>"]


@pytest.mark.parametrize(
    ("reads", "is_running", "kept", "unused"),
    [
        ([WHOLE, CUT], True, WHOLE, 1),
        ([CUT, WHOLE, CUT], True, WHOLE, 1),
        ([CUT, None, None], True, CUT, 0),
        ([["callback"], WHOLE], False, ["callback"], 1),
    ],
)
def test_running_thread_is_read_again_if_its_callers_are_missing(monkeypatch, reads, is_running, kept, unused):
    left = list(reads)

    def run(command, **options):
        functions = left.pop(0)
        frames = [{"name": name, "filename": "job.py", "line": 1} for name in functions or ()]
        output = json.dumps([{"thread_id": 1, "owns_gil": is_running, "frames": frames}]).encode()
        return subprocess.CompletedProcess(command, int(not functions), output, b"")

    monkeypatch.setattr(pyspy.subprocess, "run", run)
    (stack,) = pyspy.read_stacks(os.getpid(), 1)
    assert ([frame.function for frame in stack.frames], len(left)) == (kept, unused)
