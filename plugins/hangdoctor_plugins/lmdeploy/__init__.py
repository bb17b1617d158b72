"""LMDeploy's PyTorch backend: today's engine loop, and that of 0.6, where rank 0 leads the others by a barrier."""

from hangdoctor_plugins.lmdeploy import (
    communication,
    early_barrier,
    early_requests,
    front_end,
    pauses,
    processes,
    scheduling,
    steps,
)
from hangdoctor_plugins.lmdeploy.description import plugin

__all__ = [
    "communication",
    "early_barrier",
    "early_requests",
    "front_end",
    "pauses",
    "plugin",
    "processes",
    "scheduling",
    "steps",
]
