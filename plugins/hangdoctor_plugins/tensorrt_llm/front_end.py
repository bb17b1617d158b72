"""The process that spawns the ranks. It counts no requests, since one that is cancelled early may get no answer."""

import os

from hangdoctor.plugin import identify, stopping
from hangdoctor_plugins.tensorrt_llm.description import plugin


@plugin.hook("tensorrt_llm.llmapi.mpi_session:MpiPoolSession._start_mpi_pool")
def _workers_are_spawned() -> None:
    """They are handed only variables with the engine's prefix."""
    identify("front end", front_end=True)  # first, as it may set the variable that names the job's folder
    for name, value in list(os.environ.items()):
        if name.startswith("HANGDOCTOR") and name != "HANGDOCTOR_RANK_CLAIM":
            os.environ[f"TLLM_{name}"] = value


# Not PyExecutor.shutdown: start-up runs one executor to size the KV cache, and shuts it down.
@plugin.hook("tensorrt_llm.executor.proxy:GenerationExecutorProxy.pre_shutdown")
def _workers_are_stopped() -> None:
    stopping()
