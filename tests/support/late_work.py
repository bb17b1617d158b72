"""What a late rank does in the tests of working ranks. Each function goes on until `stop` has an item."""

import hashlib
import json
import logging
import os
import queue
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch


def until_file_exists(name):
    """A list that gets an item then."""

    def watch():
        while not os.path.exists(name):
            time.sleep(0.1)
        stop.append(True)

    stop = []
    threading.Thread(target=watch, daemon=True).start()
    return stop


def _until(stop):
    while not stop:
        yield


def saves_to_a_slow_disk(stop):
    os.makedirs("checkpoint-310", exist_ok=True)
    with open("checkpoint-310/optimizer.pt", "wb") as file:
        for _ in _until(stop):
            file.write(bytes(200_000))
            time.sleep(0.1)


def reads_a_slow_file(stop):
    with open("dataset.bin", "wb") as file:
        file.truncate(1 << 32)
    with open("dataset.bin", "rb") as file:
        while not stop:
            file.read(200_000)
            time.sleep(0.1)


_SINK = """
import contextlib, socket, time
with socket.create_server(("127.0.0.1", 0)) as server:
    print(server.getsockname()[1], flush=True)
    server.settimeout(5)
    with contextlib.suppress(TimeoutError):
        while True:
            with server.accept()[0] as peer:
                while peer.recv(1 << 20): pass
                time.sleep(0.02)
"""


def _start_sink():
    """Returns the address of a server that is not a child of this process."""
    with subprocess.Popen(["sh", "-c", '"$0" -S -c "$1" &', sys.executable, _SINK], stdout=subprocess.PIPE) as starter:
        return "127.0.0.1", int(starter.stdout.readline())


def uploads(stop):
    with socket.create_connection(_start_sink()) as store:
        for _ in _until(stop):
            store.sendall(bytes(100_000))
            time.sleep(0.1)


def uploads_with_a_connection_for_each_part(stop):
    address = _start_sink()
    for _ in _until(stop):
        with socket.create_connection(address) as store:
            store.sendall(bytes(500_000))
            store.shutdown(socket.SHUT_WR)
            store.recv(1)
        time.sleep(0.2)


def evaluates(stop):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.LayerNorm(64))
    while not stop:
        model(torch.ones(8, 64))


def multiplies_at_one_line(stop):
    matrix = torch.ones(400, 400)
    while not stop:
        matrix @ matrix


def _score(text):
    words = sorted(text.split())
    digest = hashlib.md5(" ".join(words).encode()).hexdigest()
    return json.loads(json.dumps(dict.fromkeys(words, digest)))


def scores_on_a_thread(stop):
    (thread := threading.Thread(target=lambda: [_score("a b c " * 50) and 0 for _ in _until(stop)])).start()
    thread.join()


def scores_on_many_threads(stop):
    with ThreadPoolExecutor(32) as pool:
        for _ in range(32):
            pool.submit(lambda: [_score("a b c " * 50) and 0 for _ in _until(stop)])


def _distance(one, other):
    row = list(range(len(other) + 1))
    for i, a in enumerate(one):
        above, row = row, [i + 1]
        for j, b in enumerate(other):
            row.append(min(above[j + 1] + 1, row[j] + 1, above[j] + (a != b)))
    return row[-1]


def consumes_a_queue_at_one_line(stop):
    def consume():
        while pair := pairs.get():
            _distance(*pair)

    pairs = queue.Queue(1)
    with ThreadPoolExecutor(8) as pool:
        for _ in range(8):
            pool.submit(consume)
        while not stop:
            pairs.put(("ab" * 100, "ba" * 100))
        for _ in range(8):
            pairs.put(None)


def _while_child_runs(stop, *command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        while not stop:
            time.sleep(0.1)
        child.kill()


def compresses_in_a_child(stop):
    _while_child_runs(stop, "sha256sum", "/dev/zero")


def polls_for_a_file(stop):
    while not stop and not os.path.exists("never"):
        print("waiting for the file", flush=True)
        time.sleep(0.01)


def logs_at_full_speed(stop):
    with open(os.devnull, "w") as log:
        while not stop:
            print("still waiting for the shard", file=log)


def rereads_a_status_file(stop):
    Path("status.json").write_text(json.dumps({"ready": False, "shards": "x" * 200_000}))
    while not stop and not json.loads(Path("status.json").read_text())["ready"]:
        time.sleep(0.2)


def retries_a_request(stop):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while not stop:
            try:
                opener.open(f"http://127.0.0.1:{closed.getsockname()[1]}")
            except OSError as error:
                logging.getLogger("retries").info("trying again: %s", error)


def spins(stop):
    def is_ready():
        return bool(stop)

    tries = 0
    while not is_ready():
        tries += 1


def spins_on_many_threads(stop):
    with ThreadPoolExecutor(8) as pool:
        for _ in range(8):
            pool.submit(spins, stop)


def starts_a_program_for_each_try(stop):
    while not stop and subprocess.run(["test", "-e", "never"]).returncode:
        time.sleep(0.05)


def waits_for_a_spinning_child(stop):
    Path("spin.py").write_text("flag = False\nwhile not flag:\n    pass\n")
    _while_child_runs(stop, sys.executable, "-S", "spin.py")
