"""Says what to grant when another process may not be read."""

import os
import re
from pathlib import Path

from hangdoctor.collectors.deadline import Unavailable

_CAP_SYS_PTRACE = 19
_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
_CONTAINERS = (
    "with Docker, start the container with `--cap-add SYS_PTRACE`; with Kubernetes, add SYS_PTRACE to "
    "securityContext.capabilities, or use `kubectl debug --profile=general --target CONTAINER`"
)


class Denied(Unavailable):
    pass


def ptrace_scope() -> int:
    return int(_SCOPE.read_text()) if _SCOPE.exists() else 0


def may_trace_anyone() -> bool:
    capabilities = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text(errors="replace"))
    return bool(capabilities and int(capabilities[1], 16) >> _CAP_SYS_PTRACE & 1)


def remedy(is_root: bool, is_capable: bool, scope: int) -> str:
    if scope == 3:
        return "kernel.yama.ptrace_scope is 3 until the next boot, so start the job with `hangdoctor run`"
    if is_capable:
        return "SYS_PTRACE is granted, so a seccomp, AppArmor or SELinux profile forbids it; run from the host"
    ways = [] if is_root else ['run it with `sudo "$(command -v hangdoctor)"`']
    if scope:
        ways.append(f"kernel.yama.ptrace_scope is {scope}, and `sudo sysctl kernel.yama.ptrace_scope=0` lifts that")
    return "; ".join([*ways, _CONTAINERS])


def denied() -> Denied:
    return Denied(f"ptrace is not allowed: {remedy(os.geteuid() == 0, may_trace_anyone(), ptrace_scope())}")
