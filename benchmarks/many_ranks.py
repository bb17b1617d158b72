"""One verdict for a simulated TP x PP x DP job with full journals, from the parts that its nodes send.

python benchmarks/many_ranks.py [--ranks 1024 4096 16384] [--faults absent ...] [--gloo] [--journal N]
                                [--every-replica] [--watchdog]

The nodes' work, which in a real job they do side by side, is timed apart. Each verdict runs in a fresh process.
"""

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import msgspec

from hangdoctor.bundle.writer import write_bundle
from hangdoctor.cluster.joining import join, part_of, received
from hangdoctor.cluster.messages import Part
from hangdoctor.model.heap import collector_paused
from hangdoctor.reports.terminal import render_report, render_summary

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.large_jobs import FAULTS, FULL_JOURNAL, RANKS_A_NODE, LargeJob

HEADS = ("ranks", "fault", "wall s", "CPU s", "peak MB", "bundle MB", "read", "lines", "part kB", "node ms", "stages")
ROW = "{:>6} {:15} {:>7} {:>6} {:>8} {:>10} {:>6} {:>6} {:>8} {:>10}  {}"


def peak_bytes() -> int:
    """Not getrusage(), whose peak is inherited from the parent."""
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmHWM"].split()[0]) * 1024


@collector_paused()
def judge(folder: Path) -> None:
    contents = [path.read_bytes() for path in sorted(folder.glob("*.part"), reverse=True)]
    began, marks = time.perf_counter(), {"": time.process_time()}
    own, *others = (received("", msgspec.msgpack.decode(contents.pop(), type=Part)) for _ in range(len(contents)))
    marks["receive"] = time.process_time()
    snapshot, diagnosis = join(own, others)
    marks["join"] = time.process_time()
    summary = render_summary(diagnosis, snapshot)
    marks["summary"] = time.process_time()
    bundle = write_bundle(folder, snapshot, diagnosis, summary)
    marks["bundle"] = time.process_time()
    report = render_report(diagnosis, snapshot, bundle, io.StringIO())
    marks["report"] = time.process_time()
    times = list(marks.values())
    result = {
        "wall": time.perf_counter() - began,
        "stages": {name: end - start for name, start, end in zip(list(marks)[1:], times, times[1:], strict=False)},
        "peak": peak_bytes(),
        "bundle": bundle.stat().st_size,
        "report": report,
        "analysed": len(snapshot.ranks),
        "findings": [(finding.kind, finding.culprits) for finding in diagnosis.findings],
        "unlisted": sum(
            fact["count"] for f in diagnosis.findings for fact in f.facts if fact["code"] == "more_findings"
        ),
    }
    print(json.dumps(result))


def send_share(job: LargeJob, folder: Path, nodes: range) -> list[tuple[int, float]]:
    costs = []
    for node in nodes:
        part, began = job.part(node), time.process_time()
        content = msgspec.msgpack.encode(part_of(1, part))
        costs.append((len(content), time.process_time() - began))
        (folder / f"{node:06}.part").write_bytes(content)
    return costs


def send_parts(job: LargeJob, folder: Path) -> tuple[float, float]:
    """Returns the median part's bytes, and the CPU seconds that it took to encode."""
    if not (done := folder / "sent.json").exists():
        cores = len(os.sched_getaffinity(0))
        shares = [range(first, job.ranks // RANKS_A_NODE, cores) for first in range(cores)]
        with ProcessPoolExecutor(cores) as pool:
            costs = [cost for share in pool.map(partial(send_share, job, folder), shares) for cost in share]
        done.write_text(json.dumps(list(map(statistics.median, zip(*costs, strict=True)))))
    size, encode_s = json.loads(done.read_text())
    return size, encode_s


def measure(job: LargeJob, folder: Path) -> str:
    size, encode_s = send_parts(job, folder)
    done = subprocess.run([sys.executable, __file__, "--judge", folder], stdout=subprocess.PIPE, check=True)
    result = json.loads(done.stdout)
    kinds = {kind for kind, _ in result["findings"]}
    blamed = {rank for _, culprits in result["findings"] for rank in culprits}
    are_culprits_right = blamed <= set(job.culprits) and len(blamed) + result["unlisted"] == len(job.culprits)
    if kinds != {FAULTS[job.fault]} or not are_culprits_right:
        sys.exit(f"expected {FAULTS[job.fault]} of ranks {job.culprits}, but:\n{result['report']}")
    stages = result["stages"]
    figures = (
        f"{result['wall']:.1f}",
        f"{sum(stages.values()):.1f}",
        result["peak"] // 10**6,
        f"{result['bundle'] / 1e6:.1f}",
        result["analysed"],
    )
    nodes = f"{size / 1e3:.1f}", f"{encode_s * 1e3:.0f}"
    by_stage = ", ".join(f"{name} {seconds:.1f}" for name, seconds in stages.items())
    print(ROW.format(job.ranks, job.fault, *figures, result["report"].count("\n"), *nodes, by_stage), flush=True)
    return str(result["report"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1024, 4096, 16384], help="multiples of 64, from 128")
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS)[:4])
    parser.add_argument("--gloo", action="store_true", help="no GPUs, and so no host that runs ahead")
    parser.add_argument("--every-replica", action="store_true", help="the same rank of each replica has the fault")
    parser.add_argument("--watchdog", action="store_true", help="torch's watchdog has ended the job")
    parser.add_argument("--journal", type=int, default=FULL_JOURNAL, help="operations; fewer are quicker to simulate")
    parser.add_argument("--repeat", type=int, default=3, help="verdicts from each set of parts")
    parser.add_argument("--keep", type=Path, help="a folder for the bundles and parts, which a later run uses again")
    parser.add_argument("--judge", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.judge:
        judge(options.judge)
        return
    if any(ranks % 64 or ranks < 128 for ranks in options.ranks):
        parser.error("--ranks takes multiples of 64, from 128")
    print(ROW.format(*HEADS))
    variant = "".join(f" {flag}" for flag in ("gloo", "every_replica", "watchdog") if getattr(options, flag))
    for ranks in options.ranks:
        for fault in options.faults:
            with tempfile.TemporaryDirectory() as scratch:
                folder = (options.keep or Path(scratch)) / f"{ranks}-{fault}{variant} {options.journal}".replace(
                    " ", "-"
                )
                folder.mkdir(parents=True, exist_ok=True)
                job = LargeJob(
                    ranks,
                    fault,
                    on_device=not options.gloo,
                    journal=options.journal,
                    in_every_replica=options.every_replica,
                    watchdog_s=30 * options.watchdog,
                )
                for _ in range(options.repeat):
                    report = measure(job, folder)
    print(f"\n{report}", end="")


if __name__ == "__main__":
    main()
