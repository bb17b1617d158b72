"""Run the stock (CUDA) vLLM 0.35.0 wheel on a CPU, for tests only.

Only arithmetic is replaced. Server, scheduler, executor, workers, message
queues and process groups stay vLLM's own. Inactive unless CPU_SHIM=1.
"""

import os


def _on():
    return os.environ.get("CPU_SHIM") == "1"


def select():
    return "vllm_cpu_shim.platform.ShimPlatform" if _on() else None


def install():
    if _on():
        from . import kernels

        kernels.install()
