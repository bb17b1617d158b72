"""Starts ranks as srun does: quickly, and leaving the others alone when one dies."""

import os
import socket
import subprocess
import sys

count, *command = sys.argv[1:]
with socket.socket() as probe:
    probe.bind(("127.0.0.1", 0))
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": count}
ranks = [
    subprocess.Popen([sys.executable, *command], env={**os.environ, **world, "RANK": str(n), "LOCAL_RANK": str(n)})
    for n in range(int(count))
]
sys.exit(max(abs(rank.wait()) for rank in ranks))
