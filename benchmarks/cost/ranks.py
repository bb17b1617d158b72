"""What runs in a rank. The benchmark sends a method's name and arguments, and gets its result."""

import gc
import json
import os
import random
import signal
import statistics
import sys
import threading
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401

import hangdoctor
from benchmarks.cost import probes
from benchmarks.cost.jobs import in_turns
from benchmarks.cost.workloads import BATCH, DEPTH, WORKLOADS, deep
from hangdoctor.agent import api

_DEADLINE_S = 1800


class Rank:
    def __init__(self, rank: int, size: int, folder: str, watched: bool, timed: bool = False, **options: Any) -> None:
        self.stopwatch = probes.Stopwatch() if timed else None
        self.folder, self.watched, self.untapped = folder, watched, probes.methods()
        began_ns = time.thread_time_ns()
        if watched and not options.pop("enable_later", False):
            self.enable(options.pop("stall_after", None))
        self.enable_ns = time.thread_time_ns() - began_ns
        self.tapped = probes.methods()
        if self.stopwatch:
            self.stopwatch.surround()
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
        self.prepare(**options)
        gc.freeze()  # a full collection of torch's objects takes 0.1 s, and lands anywhere

    def prepare(self) -> None:
        pass

    def enable(self, stall_after: float | None) -> None:
        hangdoctor.enable(out=self.folder, stall_after=stall_after)

    def journal(self) -> Path:
        return next(Path(os.environ["HANGDOCTOR_JOURNALS"]).glob(f"{os.getpid()}-*.journal"))

    def coordinator_pid(self) -> int:
        """Waits until the agent is at its full work, which includes copying the Flight Recorder."""
        from hangdoctor.agent import _core
        from hangdoctor.journal.layout import CONTROL, CONTROL_AT

        deadline = time.monotonic() + 60
        while not _core.recorder_copy_is_live():
            if time.monotonic() > deadline:
                raise SystemExit("hangdoctor cannot read this torch's Flight Recorder; use the pinned release")
            time.sleep(0.05)
        self.agent_clocks = probes.agent_clocks()
        with self.journal().open("rb") as file:
            offset = CONTROL_AT.start + CONTROL.offset_of("coordinator_pid")
            return int.from_bytes(os.pread(file.fileno(), 4, offset), "little")

    def agent_threads_ns(self) -> int:
        return sum(map(time.clock_gettime_ns, self.agent_clocks.values()))


class Calls(Rank):
    """One small all_reduce, over and over."""

    def prepare(self) -> None:
        self.tensor, self.groups = torch.zeros(16), {"gloo": dist.group.WORLD}
        if dist.get_debug_level() != dist.DebugLevel.DETAIL:  # which refuses this backend
            self.groups["fake"] = dist.new_group(backend="fake")

    def pin(self) -> None:
        """What a hand-over to gloo's thread costs depends on the core that it wakes on."""
        for tid in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(tid), {max(os.sched_getaffinity(0))})

    def _repeat(self, backend: str, count: int) -> int:
        tensor, group, began_ns = self.tensor, self.groups[backend], time.process_time_ns()
        for _ in range(count):
            dist.all_reduce(tensor, group=group)
        return time.process_time_ns() - began_ns

    def cpu_ns_a_call(self, backend: str, count: int, with_taps: bool = True) -> float:
        """Of all threads but the agent's."""
        probes.install(self.tapped if with_taps else self.untapped)
        deep(DEPTH, self._repeat, backend, 20)
        agent_ns = self.agent_threads_ns if self.watched else int
        before_ns = agent_ns()
        return float(deep(DEPTH, self._repeat, backend, count) - (agent_ns() - before_ns)) / count

    def turn(self, backend: str, count: int, batches: int) -> dict[str, float]:
        """The median batch, with and without the taps. They alternate quickly, because the machine's speed drifts."""
        found: dict[str, list[float]] = {"tapped": [], "untapped": []}
        for name in in_turns(list(found), batches // 2):
            found[name].append(self.cpu_ns_a_call(backend, count, name == "tapped"))
        return {name: statistics.median(times) for name, times in found.items()}

    def operate(self, count: int) -> int:
        """Mostly on the fake backend, for speed. Returns the bytes that the rank then holds."""
        fast, tensors = self.groups.get("fake", dist.group.WORLD), [[torch.zeros(size)] for size in range(1, 991)]
        for step in range(count // 1000):
            with hangdoctor.phase("step"):
                for tensor in tensors:
                    fast.allreduce(tensor).wait()
                self._repeat("gloo", 10)
            hangdoctor.note(step=step)
            hangdoctor.progress()
        fields = dict(line.split(":") for line in Path("/proc/self/smaps_rollup").read_text().splitlines()[1:])
        held = int(fields["Anonymous"].split()[0]) * 1024
        if self.watched:
            held += sum(file.stat().st_blocks * 512 for file in self.journal().parent.iterdir())
            held += os.path.getsize(sys.modules["hangdoctor.agent._core"].__file__ or "")
        return held


class Steps(Rank):
    """A model's loop, with every mark that the docs advise."""

    def prepare(self, workload: str, lottery: bool = False) -> None:
        self.step, self.collectives = WORKLOADS[workload]()
        self.lottery = probes.Lottery(self.untapped, self.tapped) if lottery else None

    def _run(self, count: int) -> list[int]:
        clock, in_marks_ns = time.thread_time_ns, []
        for _ in range(count):
            began_ns = clock()
            with hangdoctor.phase("step"):
                hangdoctor.note(batch=BATCH)
                in_marks_ns.append(clock() - began_ns)
                self.step()
                began_ns = clock()
            hangdoctor.progress(BATCH, pending=BATCH)
            in_marks_ns.append(clock() - began_ns)
        return in_marks_ns

    def run(self, count: int) -> dict[str, int]:
        in_marks_ns = deep(DEPTH - 10, self._run, count)  # the model adds the rest
        longest_ns = max(in_marks_ns + (self.stopwatch.take() if self.stopwatch else []))
        return {"collectives": self.collectives, "in_marks_ns": sum(in_marks_ns), "longest_ns": longest_ns}

    def warm_up_with(self, workload: str, count: int) -> None:
        measured, (self.step, _) = self.step, WORKLOADS[workload]()
        self.run(count)
        self.step = measured

    def taps_ns_a_step(self, count: int) -> float:
        assert self.lottery
        self.lottery.is_drawing = True
        self.run(count)
        self.lottery.is_drawing = False
        return self.lottery.take_added_ns() / count

    def off_and_on_ns(self, pairs: int) -> list[list[int]]:
        """Pairs of neighbouring steps, one without the taps and marks and one with them. Of the job's own threads."""
        assert self.lottery
        annotator, lots, found = api.annotator, random.Random(0), []
        for _ in range(pairs):
            found.append([0, 0])
            for is_on in lots.sample([False, True], 2):  # every rank draws the same order
                self.lottery.is_on, api.annotator = is_on, annotator if is_on else None
                before_ns = time.process_time_ns() - self.agent_threads_ns()
                self.run(1)
                found[-1][is_on] = time.process_time_ns() - self.agent_threads_ns() - before_ns
        self.lottery.is_on, api.annotator = True, annotator
        return found

    def time_to_enable_ns(self) -> int:
        return self.enable_ns


class SilentNode(Rank):
    """Computes without a word for so long that the coordinator asks for its stacks."""

    def prepare(self, threads: int, frames: int) -> None:
        for _ in range(threads):
            threading.Thread(target=deep, args=(frames, threading.Event().wait), daemon=True).start()
        dist.barrier()

    def held_up_ns(self, seconds: float) -> list[int]:
        """Each stretch of CPU time that the agent's Python thread used while this one got nowhere."""
        clock, stretches = self.agent_clocks["hangdoctor-py"], []
        last_ns, until = time.clock_gettime_ns(clock), time.monotonic() + seconds
        while time.monotonic() < until:
            if (used_ns := time.clock_gettime_ns(clock)) != last_ns:
                stretches.append(used_ns - last_ns)
                last_ns = used_ns
        return stretches


def main() -> None:
    signal.alarm(_DEADLINE_S)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    kind, *plan, options = json.loads(sys.argv[1])
    rank = {each.__name__: each for each in Rank.__subclasses__()}[kind](*plan, **options)
    print("null", file=answers, flush=True)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(rank, method)(*arguments)), file=answers, flush=True)
    dist.destroy_process_group()


main()
