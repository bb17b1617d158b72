"""Snapshots of each shape that a report must cope with."""

import functools

from click.testing import CliRunner

from hangdoctor.bundle.writer import replace_bundle
from hangdoctor.cli.main import main
from hangdoctor.model.code import Frame, RaisedError, SourceLine, Stack
from hangdoctor.model.diagnosis import Diagnosis
from hangdoctor.model.hardware import Gpu, Hardware, Xid
from hangdoctor.model.operations import Group, Link, Operation
from hangdoctor.model.snapshot import Gap, Input, Note, Phase, Process, Snapshot
from support.queueing import serve
from support.simulator import START_NS, Plan, simulate

HOSTILE = (
    "\"'></pre></title></svg><script>window.ran=1</script><img src=x.png onerror=window.ran=1>{{7*7}}{0}"
    "\n```\n</details>|[link](x.html) @octocat #12 \x1b[2J\u202e"
)


def save(path, snapshot, output=""):
    replace_bundle(path, snapshot, Diagnosis(state="unknown"), "", output)  # readers diagnose afresh
    return path


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, color=True)


def written(folder, snapshot, suffix):
    done = invoke("report", save(folder / "job.zip", snapshot), "-o", target := folder / f"report{suffix}")
    assert done.exit_code == 0, done.output
    return target


def placed(snapshot, per_host=8):
    """Gives each rank a host and a GPU. As on real hosts, pids repeat."""
    hosts = {}
    for process in sorted(snapshot.processes, key=lambda process: process.rank):
        node, index = divmod(process.rank, per_host)
        process.host, process.pid, process.gpus = f"node{node}", 100 + index, [f"GPU-{node}-{index}"]
        gpu = Gpu(process.gpus[0], index, "H100", busy_percent=100, memory_busy_percent=0, power_w=130)
        gpu.power_limit_w, gpu.used_bytes, gpu.total_bytes = 700, 60 << 30, 80 << 30
        hosts.setdefault(node, Hardware(process.host, process.observed_ns, "580.65", [])).gpus.append(gpu)
    snapshot.hardware = list(hosts.values())
    return snapshot


def hung(tp=2, pp=1, dp=1, fault="absent", seed=1, steps=3, **options):
    snapshot, culprit = simulate(Plan(tp, pp, dp, steps, fault, seed, **options))
    for process in snapshot.processes:
        if process.rank == culprit and fault == "absent":
            process.stacks[0].frames = (Frame("/app/data.py", 7, "next_batch"), *process.stacks[0].frames)
    snapshot.sources = {"/app/data.py": {7: SourceLine("return batches.get()", ("rank == reader",))}}
    return placed(snapshot)


@functools.cache
def huge():
    snapshot = hung(8, 8, 64, steps=1, seed=3)
    gpu = snapshot.hardware[5].gpus[1]
    gpu.xids, gpu.throttled_by = [Xid(13, START_NS - 10**12)], ("heat",)
    return snapshot


def ring(size=2):
    """Each rank receives from the next."""
    processes = []
    for rank in range(size):
        peer = (rank + 1) % size
        process = Process(100 + rank, START_NS + 10**11, role="rank", rank=rank, world_size=size)
        process.groups, process.links = [Group(1, "0", tuple(range(size)))], [Link(1, "recv", peer, 0, 1)]
        process.operations = [Operation("recv", 1, 1, "blocked", START_NS, peer=peer)]
        processes.append(process)
    return Snapshot(processes)


def slow():
    *_, snapshot = serve(120, 4, lambda chance: 40, 4, seed=1)
    return snapshot


def stalled():
    snapshot = slow()
    (process,) = snapshot.processes
    process.observed_ns = process.heartbeat_ns = process.observed_ns + 60 * 10**9
    process.phases = [Phase("prefill", process.progress.advanced_ns, 1)]
    process.stacks = [Stack(1, (Frame("/app/serve.py", 12, "prefill"),), is_main=True)]
    return snapshot


def dumped():
    """As from Flight Recorder dumps: no pids, stacks or call sites."""
    snapshot, _ = simulate(Plan(4, 1, 2, 3, "absent", 2, on_device=True))
    for process in snapshot.processes:
        process.pid, process.stacks, process.sites, process.from_dump = 0, [], {}, True
    snapshot.post_mortem, snapshot.inputs = True, [Input(f"trace_{n}", "Flight Recorder dump") for n in range(8)]
    return snapshot


def bare():
    inputs = [Input("slurm-7.out", "log"), Input("core.412", skipped="it is not text")]
    return Snapshot([], inputs=inputs, gaps=[Gap("stacks", "a log has none")], post_mortem=True)


def hostile():
    snapshot = hung(3)
    frame = Frame(f"/app/{HOSTILE}", 1, HOSTILE)
    for process in snapshot.processes:
        process.host, process.command, process.environment = HOSTILE, [HOSTILE], {HOSTILE: HOSTILE, "```": ""}
        process.sites = dict.fromkeys(process.sites, (frame,))
        process.stacks = [Stack(1, (frame,), is_main=True), Stack(2, (frame,), HOSTILE)]
        process.phases, process.notes = [Phase(HOSTILE, START_NS)], [Note(START_NS, {HOSTILE: float("nan")})]
        process.handled = [RaisedError(1, "handled", HOSTILE, HOSTILE, START_NS)]
        for group in process.groups:
            group.label += HOSTILE
    snapshot.name, snapshot.sources = HOSTILE, {frame.file: {1: SourceLine(HOSTILE, (HOSTILE,))}}
    snapshot.gaps, snapshot.inputs = [Gap("```", HOSTILE)], [Input(HOSTILE, skipped=HOSTILE), Input(HOSTILE, HOSTILE)]
    snapshot.hardware[0].host = snapshot.hardware[0].gpus[0].model = HOSTILE
    return snapshot


CASES = {
    "two ranks": hung,
    "4096 ranks": huge,
    "mismatch": lambda: hung(4, 2, 2, "size", seed=4),
    "half unseen": lambda: hung(4, 1, 2, seed=5, missing_share=0.5),
    "deadlock": ring,
    "healthy": lambda: hung(2, 2, 2, None),
    "slowdown": slow,
    "stall": stalled,
    "dumps": dumped,
    "no processes": bare,
    "hostile": hostile,
}
SMALL_CASES = [case for case in CASES if case != "4096 ranks"]
