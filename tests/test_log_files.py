"""Logs as people save them, logs of real processes, and public ones."""

import faulthandler
import os
import queue
import random
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.jobs import LIMIT_S, lines, sole_finding, wait_for
from support.logs import (
    LOST_PEER,
    PREFIXES,
    SAMPLES,
    SPOILERS,
    Pipe,
    blamed,
    dump_signal,
    pyspy,
    said,
    sample,
    snapshot_of,
    summary,
    timeout,
    traceback,
    verdict,
    word_wrapped,
    world,
)

from hangdoctor.collectors.pyspy import program
from hangdoctor.readers.logs import LogReader
from hangdoctor.readers.logs.record import MAX_ENTRIES

OWN = {
    "mismatch": world(3) + timeout(0) + timeout(1, "BROADCAST") + timeout(2),
    "absent": world(3) + timeout(0) + timeout(1) + dump_signal(2, 0, 49, 49),
    "crash": traceback(2, "KeyError: 'x'") + traceback(0, LOST_PEER) + traceback(1, LOST_PEER) + summary({2: 1}, 2),
    "stacks": pyspy(5, "all_reduce (torch/distributed/distributed_c10d.py:9)") + pyspy(6, "get (queue.py:171)"),
}
# The state, the kind, who is blamed, and what must be said.
PUBLIC = {
    "watchdog_op_mismatch.log": ("hung", "mismatch", [], ["#80078", "rank 3 called all_reduce", "neither side"]),
    "watchdog_wrapped_lines.log": ("hung", "undecided", [], ["ranks 1-2", "5,164,000", "group of 4", "2 further"]),
    "watchdog_dump_signal.log": ("hung", "undecided", [], ["Rank 1 reported", "#233659", "another group"]),
    "watchdog_stuck_heartbeat.log": ("hung", "undecided", [], ["rank 2 timed out", "group of 8", "Rank 7", "480 s"]),
    "ras_mismatch.log": ("unknown", None, [], ["fa93daea854b060b", "640 by 30", "ahead and does not lag: ranks 12-13"]),
    "nccl_coll_mismatch.log": ("unknown", "mismatch", [], ["0x28c", "(device 2) called AllGather", "pointers"]),
    "nccl_warn_ib.log": ("failed", "undecided", [], ["pid 3468", "192.0.2.12", "retries exhausted", "remote error"]),
    "gloo_peer_closed.log": ("failed", "undecided", [], ["rank 5 lost", "victim", "21932", "1475989"]),
    "pyspy_16_procs_dataloader.log": ("unknown", "absent", [688514], ["16 processes", "DataLoader", "in recv"]),
    "pyspy_backward_thread.log": ("unknown", None, [], ["in all_gather_into_tensor, on thread 4079"]),
    "xid119_gsp_timeout.log": ("unknown", "device", [], ["0000:61:00", "5 times", "45 s apart", "not be the cause"]),
    "xid63_nvidia_smi_q.log": ("unknown", None, [], ["177 corrected and 0", "pending", "no evidence of a hang"]),
    "nvidia_smi_spin.log": ("unknown", None, [], ["GPUs 0-2 100% busy at 65-76 W of 300 W", "no culprit"]),
}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_log_gives_its_conclusion(name):
    state, kind, culprits, phrases = PUBLIC[name]
    diagnosis = verdict(sample(name))
    assert (diagnosis.state, [finding.kind for finding in diagnosis.findings]) == (state, [kind] if kind else [])
    assert blamed(diagnosis) == culprits and [phrase for phrase in phrases if phrase not in said(diagnosis)] == []
    assert {path.name for path in SAMPLES.glob("*.log")} == PUBLIC.keys()


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize("name", [*OWN, *PUBLIC])
def test_saved_file_gives_the_same_as_a_clean_one(name, spoiler):
    text = OWN.get(name) or sample(name)
    if name == "watchdog_wrapped_lines.log":  # prefixes come before a terminal's line breaks
        text = text.replace("\n", "").replace("[rank", "\n[rank").lstrip() + "\n"
    clean, spoilt = verdict(text), verdict(SPOILERS[spoiler](text))
    if spoiler == "ray":  # its prefix adds a pid and a host
        assert (spoilt.state, blamed(spoilt)) == (clean.state, blamed(clean))
    else:
        assert spoilt == clean
    assert name in PUBLIC or blamed(clean)


@pytest.mark.parametrize("width", [70, 95, 120])
def test_watchdog_lines_broken_between_words(width):
    text = timeout(0) + timeout(1, "BROADCAST") + timeout(2) + dump_signal(3, 0, 50, 49)
    assert verdict(word_wrapped(text, width)) == verdict(text)


def test_each_file_says_what_it_held():
    reader = LogReader()
    assert reader.read("a", Pipe(OWN["absent"].encode())) == ["NCCL watchdog lines"]
    assert "a torchrun summary" in reader.read("b", Pipe(OWN["crash"].encode()))
    for content in (b"", b"epoch 1\n", random.Random(0).randbytes(100_000)):
        assert reader.read("c", Pipe(content)) == [] and snapshot_of(content).logs is None


def test_damaged_logs_never_give_a_traceback():
    chance = random.Random(0)
    texts = [*OWN.values(), *(path.read_text() for path in sorted(SAMPLES.glob("*.log")))]
    for _ in range(400):
        pieces = "".join(chance.sample(texts, 3)).splitlines(keepends=True)
        for _ in range(6):
            at, cut = chance.randrange(len(pieces)), chance.randrange(200)
            extra = chance.choice(["", "0", "9" * 30, "\n", chance.choice(pieces), *PREFIXES.values()])
            pieces[at] = pieces[at][:cut] + extra + pieces[at][cut + chance.randrange(3) :]
        verdict("".join(pieces))


@pytest.mark.parametrize("unit", ["x", "[rank1]:", "Thread ", timeout(1).replace("\n", " ")], ids=range(4))
def test_endless_line_is_not_held_whole(unit):
    content = (unit + "." * 2000).encode() * (24_000_000 // (len(unit) + 2000)) + timeout(3, seq=7).encode()
    tracemalloc.start()
    try:
        logs = snapshot_of(content).logs
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < len(content) / 2 and any(seen.writer.rank == 3 for seen in logs.timeouts)


def test_nobody_is_blamed_once_messages_had_to_be_dropped():
    flood = "".join(timeout(rank, seq=60, group=None) for rank in range(3, MAX_ENTRIES + 9))
    snapshot = snapshot_of(OWN["mismatch"] + flood)
    assert len(snapshot.logs.timeouts) == MAX_ENTRIES
    diagnosis = verdict(OWN["mismatch"] + flood)
    assert not blamed(diagnosis) and "more distinct messages" in said(diagnosis)


def fails(rank, how):
    group = dist.new_group(timeout=timedelta(seconds=100))
    dist.barrier()
    if rank == 1 and how == "raise":
        raise ValueError("bad batch")  # culprit
    if rank == 1:
        time.sleep(140)
    if how == "sleep":
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), group)
    dist.all_reduce(torch.ones(1), group=group)


def test_real_crash(start):
    job = start(fails, ranks=2, launcher="torchrun", run=None, how="raise")
    assert job.wait() != 0
    assert lines(sole_finding(verdict(job.stderr), "exited", [1])) == {job.line()}


def test_real_timeout_does_not_follow_torchrun_in_blaming_the_victim(start):
    job = start(fails, ranks=2, launcher="torchrun", run=None, how="sleep")
    assert job.wait() != 0
    diagnosis = verdict(job.stderr)
    assert sole_finding(diagnosis, "undecided", []).waiting == [0] and diagnosis.state == "hung"
    assert "gives rank 0" in said(diagnosis) and "No error is shown of rank 1" in said(diagnosis)


def starves(rank):
    faulthandler.register(signal.SIGUSR1, os.open(f"stacks-{rank}", os.O_WRONLY | os.O_CREAT))
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    os.write(sys.stdout.fileno(), f"ready {rank} {os.getpid()}\n".encode())
    if rank == 1:
        queue.Queue().get()  # culprit
    dist.all_reduce(torch.ones(1))


def test_real_stack_dumps(start):
    job = start(starves, ranks=2, run=None)
    pids = job.pids

    def spied(*flags):
        commands = ([program(), "dump", *flags, "--pid", str(pid)] for pid in pids)
        return b"".join(subprocess.run(command, capture_output=True, timeout=LIMIT_S).stdout for command in commands)

    def signalled():
        return verdict(*((job.folder / f"stacks-{rank}").read_text() for rank in range(2)))

    if not spied():
        pytest.skip("py-spy may not read processes here")
    wait_for(lambda: verdict(spied()).findings)
    for flags in ((), ("--json",), ("--nonblocking",), ("--locals", "--full-filenames")):
        finding = sole_finding(verdict(spied(*flags)), "absent", [])
        assert (finding.culprit_pids, lines(finding)) == ([pids[1]], {job.line()}), flags
    for pid in pids:
        os.kill(pid, signal.SIGUSR1)
    (finding,) = wait_for(lambda: signalled().findings, lambda: said(signalled()))
    assert lines(finding) == {job.line()} and not finding.culprits
