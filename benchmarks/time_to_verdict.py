"""How long a verdict on four ranks takes, against the time that hangdoctor was told to wait.

python benchmarks/time_to_verdict.py
"""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path

ROUNDS = 5
STALL_AFTER_S = 5
WATCH_S = 2
HANGDOCTOR = [sys.executable, "-m", "hangdoctor"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
JOB = """
import signal, time, torch, torch.distributed as dist
signal.alarm(120)
dist.init_process_group("gloo")
for step in range(3000):
    if (dist.get_rank(), step) == (2, 2500):
        print(time.time(), flush=True)
        time.sleep(120)
    dist.all_reduce(torch.ones(4))
"""


def start_nodes(
    folder: str, layout: tuple[int, ...], script: list[str], flags: Sequence[str] = ()
) -> list[subprocess.Popen[bytes]]:
    """One `hangdoctor run` at default settings for each node, with so many ranks. They meet over loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(layout)}"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    return [
        subprocess.Popen(
            [*HANGDOCTOR, "run", *flags, "--", *torchrun, f"--node-rank={node}", f"--nproc-per-node={ranks}", *script],
            cwd=folder,
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        for node, ranks in enumerate(layout)
    ]


def measure(attached: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(JOB)
        watch = [] if attached else [*HANGDOCTOR, "run", f"--stall-after={STALL_AFTER_S}", "--on-hang=kill", "--"]
        with subprocess.Popen(
            [*watch, *TORCHRUN, "--nproc-per-node=4", "job.py"],
            cwd=folder,
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as job:
            assert job.stdout
            hung_at = float(job.stdout.readline())
            if attached:
                done = subprocess.run([*HANGDOCTOR, "attach", str(job.pid)], cwd=folder, capture_output=True, text=True)
                job.terminate()
                took_s = time.time() - hung_at
                assert done.returncode == 3, done
        (bundle,) = Path(folder).glob("hangdoctor-out/*.zip")
        with zipfile.ZipFile(bundle) as archive:
            cause = json.loads(archive.read("diagnosis.json"))["findings"][0]["facts"][0]
        assert (cause["code"], cause["who"]["ranks"]) == ("never_issued", [2]), cause
        return took_s if attached else bundle.stat().st_mtime - hung_at


def main() -> None:
    for name, attached, told_s in (("run", False, STALL_AFTER_S), ("attach", True, WATCH_S)):
        times = [measure(attached) for _ in range(ROUNDS)]
        median = statistics.median(times)
        print(f"{name}: {median:.1f} s (worst {max(times):.1f} s), {median / told_s:.2f} times its {told_s} s wait")


if __name__ == "__main__":
    main()
