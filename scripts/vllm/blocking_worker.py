"""A worker extension that makes one rank block inside its next step, for as long as a file names that rank."""

import os
import time
from pathlib import Path

import torch.distributed as dist
from torch.nn.modules.module import register_module_forward_pre_hook


def _file(name: str) -> Path:
    return Path(os.environ["BLOCK_FOLDER"], f"{name}-{dist.get_rank()}")


def _block_if_asked(module: object, inputs: object) -> None:
    if type(module).__name__.endswith("MLP"):
        if not _file("pid").exists():  # old releases give their workers no title
            _file("pid").write_text(str(os.getpid()))
        while _file("block").exists():
            time.sleep(0.5)
        if _file("sleep").exists():
            time.sleep(3600)


register_module_forward_pre_hook(_block_if_asked)


class Extension:
    """Naming this is what has each worker import the module."""

    def update_weight(self) -> None:
        """As a framework for reinforcement learning adds it. No weight changes, but the ranks wait for each other."""
        while _file("block-update").exists():
            time.sleep(0.5)
        dist.barrier()
