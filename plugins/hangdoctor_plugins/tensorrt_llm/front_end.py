"""The process that spawns the ranks. It counts no requests, since one that is cancelled early may get no answer."""

from hangdoctor.plugin import identify, stopping
from hangdoctor_plugins.tensorrt_llm.description import plugin


@plugin.hook("tensorrt_llm.llmapi.mpi_session:MpiPoolSession._start_mpi_pool")
def _workers_are_spawned() -> None:
    identify("front end", front_end=True)


# Not PyExecutor.shutdown: start-up runs one executor to size the KV cache, and shuts it down.
@plugin.hook("tensorrt_llm.executor.proxy:GenerationExecutorProxy.pre_shutdown")
def _workers_are_stopped() -> None:
    stopping()
