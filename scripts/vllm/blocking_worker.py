"""A worker extension that makes one rank block inside its next step, for as long as a file names that rank."""

import os
import time
from pathlib import Path

import torch.distributed as dist
from vllm.model_executor.models.llama import LlamaMLP

_forward = LlamaMLP.forward


def _forward_unless_blocked(self: LlamaMLP, hidden: object) -> object:
    flag = Path(os.environ["BLOCK_FOLDER"], f"block-{dist.get_rank()}")
    while flag.exists():
        time.sleep(0.5)
    return _forward(self, hidden)


LlamaMLP.forward = _forward_unless_blocked


class Extension:
    """Naming this is what has each worker import the module."""
