"""The soak's job: DDP steps, idle spells and checkpoints on one rank, and at the end one real hang."""

import itertools
import os
import queue
import random
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist

import hangdoctor

SPELLS = ("idle()", "checkpoint", "idle queue", "checkpoint")


def say(line):
    os.write(1, f"{line}\n".encode())


def agreed(number):
    dist.broadcast(shared := torch.tensor([number]), 0)
    return int(shared)


def train(model, optimizer, seconds, rest_s):
    until = time.monotonic() + seconds
    while agreed(int(time.monotonic() < until)):
        with hangdoctor.phase("step"):
            hangdoctor.note(batch=16)
            optimizer.zero_grad()
            model(torch.randn(16, 128)).square().mean().backward()
            optimizer.step()
        hangdoctor.progress(1)
        time.sleep(rest_s)


def save(model, seconds):
    with hangdoctor.phase("checkpoint", timeout=10 * seconds):
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            torch.save(model.state_dict(), "checkpoint.pt")
            time.sleep(0.5)


def wait_for_request(seconds):
    requests = queue.Queue()
    threading.Timer(seconds, requests.put, ["request"]).start()
    requests.get()


def main(seconds, spell_s, rest_s, seed):
    signal.alarm(int(3 * seconds + 20 * spell_s + 600))
    dist.init_process_group("gloo")
    rank, chance = dist.get_rank(), random.Random(seed)
    model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.ReLU(), torch.nn.Linear(128, 8))
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    train(model, optimizer, 0.1, rest_s)
    say(f"pid {os.getpid()}")
    until = time.monotonic() + seconds
    for index in itertools.count():
        train(model, optimizer, spell_s * chance.uniform(0.2, 0.8), rest_s)
        if agreed(int(index >= len(SPELLS) - 1 and time.monotonic() > until and os.path.exists("may-hang"))):
            break
        spell, length_s = SPELLS[index % len(SPELLS)], spell_s * chance.uniform(1, 1.3)
        if rank == (chance.randrange(dist.get_world_size()) if spell == "checkpoint" else 0):
            say(f"spell {spell}")
            if spell == "checkpoint":
                save(model, length_s)
            elif spell == "idle queue":
                wait_for_request(length_s)
            else:
                with hangdoctor.idle():
                    time.sleep(length_s)
        dist.barrier() if spell == "checkpoint" else agreed(0)
    if rank == 1:
        say("hanging")
        threading.Event().wait()
    dist.barrier()


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
