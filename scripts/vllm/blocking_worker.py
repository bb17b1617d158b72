"""A worker extension that makes one rank block inside its next step, for as long as a file names that rank."""

import os
import time
from pathlib import Path

import torch.distributed as dist
from torch.nn.modules.module import register_module_forward_pre_hook


def _block_if_asked(module: object, inputs: object) -> None:
    if type(module).__name__.endswith("MLP"):
        flag = Path(os.environ["BLOCK_FOLDER"], f"block-{dist.get_rank()}")
        while flag.exists():
            time.sleep(0.5)


register_module_forward_pre_hook(_block_if_asked)


class Extension:
    """Naming this is what has each worker import the module."""
