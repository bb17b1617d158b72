"""Every source of evidence and every GPU vendor, as "module:Class" below `hangdoctor.collectors`."""

import pkgutil
from typing import Any

# Within a stage they run in this order, and each sees what the earlier ones found.
SOURCES = [
    "stacks.python_stacks:PythonStacks",
    "stacks.asyncio_tasks:AsyncioTasks",
    "proc.process_state:ProcessState",
    "proc.requests:AwaitedRequests",
    "stacks.thread_sleeps:ThreadSleeps",
    "gpu.gpu_state:GpuState",
    "network.infiniband:InfinibandPorts",
    "network.connections:ConnectionDigests",
    "proc.host:HostFacts",
    "packages:InstalledPackages",
    "stacks.profile:StackProfile",
    "engines.plugins:IdleStacks",
    "engines.plugins:CallAdvice",
    "engines.watchdogs:EngineTimeouts",
    "stacks.app_frames:AppFrames",
    "stacks.source_lines:SourceLines",
    "engines.metrics_source:EngineMetrics",
    "nccl_state.source:NcclCounters",
    "stacks.native_stacks:NativeStacks",
    "nccl_ras.source:NcclRas",
    "cuda_gdb.source:RunningKernels",
]

GPU_VENDORS = [
    "nvidia.vendor:Nvidia",
]


def instantiate(entry: str, interface: type) -> Any:
    instance = pkgutil.resolve_name(f"{__package__}.{entry}")()
    if not isinstance(instance, interface) or not hasattr(instance, "name"):
        raise ValueError(f"{entry} must be a subclass of {interface.__name__}, with a `name`")
    return instance
