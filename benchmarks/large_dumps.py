"""`hangdoctor analyze` beside torchfrtrace, on 128 Flight Recorder pickles of 2,000 entries each.

python benchmarks/large_dumps.py [absent|mismatch|operation]...

In `absent`, one rank never makes the last call. In `mismatch`, it makes that call with another size. In `operation`, it
makes another call. That is on the group of all ranks, so every dump is then read in full.
"""

import contextlib
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

RANKS, ENTRIES, TP, FRAMES, CULPRIT, ROUNDS = 128, 2000, 8, 30, 77, 5
FRAME = [{"name": f"layer_{n}", "filename": f"/app/model/part_{n}.py", "line": 10 * n} for n in range(FRAMES + 16)]
CAUSES = {"absent": "never_issued", "mismatch": "calls_differ", "operation": "calls_differ"}


def dump_of(rank: int, fault: str) -> dict[str, object]:
    """Nine of ten operations are on a tensor-parallel group. As in torch's own pickles, equal frames are shared."""
    tp = str(1 + rank // TP)
    groups = {"0": ("default_pg", range(RANKS)), tp: ("tp", range(rank // TP * TP, rank // TP * TP + TP))}
    counts, entries = dict.fromkeys(groups, 0), []
    is_absent = rank == CULPRIT and fault == "absent"
    for record in range(ENTRIES - is_absent):
        name, is_over = "0" if record % 10 == 9 else tp, record < ENTRIES - 1
        counts[name] += 1
        slip = fault if rank == CULPRIT and not is_over else ""
        rows = 8 + record % 10 + (slip == "mismatch")
        entries.append(
            {
                "record_id": record,
                "pg_id": int(name != "0"),
                "process_group": (name, groups[name][0]),
                "collective_seq_id": counts[name],
                "p2p_seq_id": 0,
                "op_id": counts[name],
                "profiling_name": "nccl:broadcast" if slip == "operation" else "nccl:all_reduce",
                "time_created_ns": 10**18 + 10**6 * record + rank,
                "input_sizes": [[rows, 4096]],
                "input_dtypes": ["BFloat16"],
                "output_sizes": [[rows, 4096]],
                "output_dtypes": ["BFloat16"],
                "state": "completed" if is_over else "scheduled",
                "time_discovered_started_ns": None,
                "time_discovered_completed_ns": 10**18 + 10**6 * record + 999 if is_over else None,
                "retired": is_over,
                "timeout_ms": 600000,
                "is_p2p": False,
                "thread_id": "140000000000000",
                "thread_name": "python",
                "frames": [FRAME[FRAMES + record % 10], *FRAME[1:FRAMES]],
            }
        )
    config = {name: {"name": name, "desc": label, "ranks": str([*ranks])} for name, (label, ranks) in groups.items()}
    status = {
        str(int(name != "0")): {
            "last_enqueued_collective": count,
            "last_started_collective": -1,
            "last_completed_collective": count - (name == "0" and not is_absent),
        }
        for name, count in counts.items()
    }
    return {
        "version": "2.10",
        "comm_lib_version": "2.28.9",
        "pg_config": config,
        "pg_status": status,
        "entries": entries,
    }


def megabytes(process: psutil.Process) -> float:
    """Of all of its processes together, with shared pages counted once."""
    with contextlib.suppress(psutil.Error):
        return sum(each.memory_full_info().pss for each in (process, *process.children())) / 1e6
    return 0.0


def peak_megabytes(command: list[str]) -> float:
    """In a run of its own: the sampling takes CPU time from a program that uses every core."""
    samples = [0.0]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as running:
        process = psutil.Process(running.pid)
        while running.poll() is None:
            samples.append(megabytes(process))
            time.sleep(0.1)
    return max(samples)


def measure(command: list[str]) -> tuple[float, float, str]:
    """Wall and CPU seconds, and the output."""
    before, began = os.times(), time.monotonic()
    output = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    wall_s, after = time.monotonic() - began, os.times()
    return wall_s, after.children_user + after.children_system - before.children_user - before.children_system, output


def compare(fault: str, folder: str) -> None:
    for rank in range(RANKS):
        Path(folder, f"trace_{rank}").write_bytes(pickle.dumps(dump_of(rank, fault), 2))
    analyze = [sys.executable, "-m", "hangdoctor", "analyze", folder]
    (finding,) = json.loads(subprocess.run([*analyze, "--json"], capture_output=True).stdout)["findings"]
    assert (finding["facts"][0]["code"], finding["culprits"]) == (CAUSES[fault], [CULPRIT]), finding
    torchfrtrace = [str(Path(sys.executable).with_name("torchfrtrace")), "--prefix=trace_", folder]
    rounds = []
    for _ in range(ROUNDS):
        *ours, said = measure(analyze)
        assert finding["headline"] in " ".join(said.split()), said
        *theirs, said = measure(torchfrtrace)
        assert "Traceback" not in said, said
        rounds.append([(our, their, their / our) for our, their in zip(ours, theirs, strict=True)])
    for name, measured in zip(("wall s", "CPU s"), zip(*rounds, strict=True), strict=True):
        ours, theirs, ratios = zip(*measured, strict=True)
        print(
            f"{fault}, {name}: {statistics.median(ours):.2f} against {statistics.median(theirs):.2f}, "
            f"a ratio of {statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})"
        )
    our_mb, their_mb = peak_megabytes(analyze), peak_megabytes(torchfrtrace)
    print(f"{fault}, MB: {our_mb:.0f} against {their_mb:.0f}, a ratio of {their_mb / our_mb:.1f}")


def main() -> None:
    for fault in sys.argv[1:] or CAUSES:
        with tempfile.TemporaryDirectory() as folder:
            compare(fault, folder)


if __name__ == "__main__":
    main()
