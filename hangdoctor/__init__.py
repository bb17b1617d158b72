"""Finds the rank, operation and line at which a distributed PyTorch job hung."""

from hangdoctor.agent.api import enable, idle, note, phase, progress

__version__ = "0.1.0"
__all__ = ["enable", "idle", "note", "phase", "progress"]
