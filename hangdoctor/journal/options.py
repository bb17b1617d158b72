"""Checks the options that enable() passes to the coordinator through the journal."""

import math
import os
from collections.abc import Mapping

ON_HANG = ("report", "kill")
_SWITCH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def seconds(name: str, value: object) -> float:
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be a number of seconds above 0, such as 30; got {value!r}")
    return number


def address(value: object) -> tuple[str, int]:
    """From `PORT` or `HOST:PORT`. With no host it is loopback."""
    host, _, port = str(value).rpartition(":")
    if not (port.isascii() and port.isdecimal() and len(port) < 6 and 0 < int(port) < 65536):
        raise ValueError(f"listen must be PORT or HOST:PORT, such as 9464 or 0.0.0.0:9464; got {value!r}")
    return host.strip("[]") or "127.0.0.1", int(port)


def _meeting_place(join: "str | os.PathLike[str]") -> str:
    """A bare word is more likely a slip than a directory."""
    if isinstance(join, str) and (join in ("auto", "off", "store") or "://" in join):
        return join
    if isinstance(join, os.PathLike) or (isinstance(join, str) and "/" in join):
        return os.path.abspath(join)
    raise ValueError(f"join must be auto, off, store or a shared directory, such as /shared/hangdoctor; got {join!r}")


def checked(
    stall_after: object = None,
    out: "str | os.PathLike[str] | None" = None,
    on_hang: str | None = None,
    on_hang_exec: str | None = None,
    phase_budgets: Mapping[str, object] | None = None,
    listen: object = None,
    nccl_ras: object = None,
    join: "str | os.PathLike[str] | None" = None,
    job_id: object = None,
) -> dict[str, object]:
    """Returns the options that were given, as plain data."""
    options: dict[str, object] = {}
    if stall_after is not None:
        options["stall_after"] = seconds("stall_after", stall_after)
    if out is not None:
        options["out"] = os.path.abspath(out)
    if on_hang is not None:
        if on_hang not in ON_HANG:
            raise ValueError(f"on_hang must be 'report' or 'kill'; got {on_hang!r}")
        options["on_hang"] = on_hang
    if on_hang_exec is not None:
        if not isinstance(on_hang_exec, str) or not on_hang_exec.strip():
            raise ValueError(f"on_hang_exec must be a shell command in a string; got {on_hang_exec!r}")
        options["on_hang_exec"] = on_hang_exec
    if phase_budgets:
        options["phase_budgets"] = {
            str(name): seconds(f"the budget of phase {name!r}", budget) for name, budget in phase_budgets.items()
        }
    if listen is not None:
        address(listen)
        options["listen"] = str(listen)
    if nccl_ras is not None:
        if (is_on := _SWITCH.get(str(nccl_ras).lower())) is None:
            raise ValueError(f"nccl_ras must be 1 or 0, or True or False; got {nccl_ras!r}")
        options["nccl_ras"] = is_on
    if join is not None:
        options["join"] = _meeting_place(join)
    if job_id is not None:
        options["job_id"] = str(job_id)
    return options
