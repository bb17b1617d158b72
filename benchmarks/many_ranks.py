"""One verdict for a simulated TP x PP x DP job with full journals, from the parts that its nodes send.

python benchmarks/many_ranks.py [--ranks 1024 4096 16384] [--faults absent ...] [--gloo] [--same-history]

The nodes' work, which in a real job they do side by side, is timed apart. Each verdict runs in a fresh process.
"""

import argparse
import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.bundle.merge import merge
from hangdoctor.bundle.parts import decode_part, encode_part, shrink
from hangdoctor.bundle.writer import write_bundle
from hangdoctor.model.heap import collector_paused
from hangdoctor.reports.terminal import render_report, render_summary

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.large_jobs import FAULTS, LargeJob

HEADS = ("ranks", "fault", "wall s", "CPU s", "peak MB", "bundle MB", "lines", "part kB", "encode ms", "CPU s by stage")
ROW = "{:>6} {:15} {:>7} {:>6} {:>8} {:>10} {:>6} {:>8} {:>10}  {}"


def peak_bytes() -> int:
    """Not getrusage(), whose peak is inherited from the parent."""
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmHWM"].split()[0]) * 1024


@collector_paused()
def judge(folder: Path) -> None:
    contents = [path.read_bytes() for path in folder.glob("*.part")]
    began, marks = time.perf_counter(), {"": time.process_time()}
    parts = [decode_part(content) for content in contents]
    marks["decode"] = time.process_time()
    snapshot = merge(parts)
    marks["merge"] = time.process_time()
    diagnosis = diagnose(snapshot)
    marks["diagnose"] = time.process_time()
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
        "findings": [(finding.kind, finding.culprits) for finding in diagnosis.findings],
    }
    print(json.dumps(result))


def send_parts(job: LargeJob, folder: Path, history_as_for: int) -> tuple[float, float]:
    """Returns the median part's bytes, and the CPU seconds that it took to encode."""
    if (done := folder / "sent.json").exists():
        size, encode_s = json.loads(done.read_text())
        return size, encode_s
    sizes, seconds = [], []
    for node, part in enumerate(job.parts()):
        began = time.process_time()
        content = encode_part(shrink(part, history_as_for))
        seconds.append(time.process_time() - began)
        sizes.append((folder / f"{node}.part").write_bytes(content))
    done.write_text(json.dumps(medians := (statistics.median(sizes), statistics.median(seconds))))
    return medians


def measure(job: LargeJob, folder: Path, history_as_for: int) -> str:
    size, encode_s = send_parts(job, folder, history_as_for)
    done = subprocess.run([sys.executable, __file__, "--judge", folder], stdout=subprocess.PIPE, check=True)
    result = json.loads(done.stdout)
    expected = [[FAULTS[job.fault], job.culprits]]
    if result["findings"] != expected:
        sys.exit(f"expected {expected}, but:\n{result['report']}")
    stages = result["stages"]
    figures = (
        f"{result['wall']:.1f}",
        f"{sum(stages.values()):.1f}",
        result["peak"] // 10**6,
        f"{result['bundle'] / 1e6:.1f}",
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
    parser.add_argument("--same-history", action="store_true", help="at each size, only what the largest job sends")
    parser.add_argument("--keep", type=Path, help="a folder for the bundles and parts, which a later run uses again")
    parser.add_argument("--judge", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.judge:
        judge(options.judge)
        return
    if any(ranks % 64 or ranks < 128 for ranks in options.ranks):
        parser.error("--ranks takes multiples of 64, from 128")
    print(ROW.format(*HEADS))
    variant = " gloo" * options.gloo + f" as {max(options.ranks)}" * options.same_history
    for ranks in options.ranks:
        for fault in options.faults:
            with tempfile.TemporaryDirectory() as scratch:
                folder = (options.keep or Path(scratch)) / f"{ranks}-{fault}{variant}".replace(" ", "-")
                folder.mkdir(parents=True, exist_ok=True)
                job = LargeJob(ranks, fault, on_device=not options.gloo)
                report = measure(job, folder, max(options.ranks) if options.same_history else 0)
    print(f"\n{report}", end="")


if __name__ == "__main__":
    main()
