"""The public calls. Until the agent starts they do nothing, and import nothing."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    import os
    from collections.abc import Callable, Mapping
    from contextlib import AbstractContextManager
    from typing import Any

    from hangdoctor.agent.marks import Marks

marks: Marks | None = None


class _Nothing:
    def __enter__(self) -> None:
        return None

    def __exit__(self, *error: object) -> None:
        return None


_NOTHING = _Nothing()


def enable(
    *,
    stall_after: float | None = None,
    out: str | os.PathLike[str] | None = None,
    on_hang: str | None = None,
    on_hang_exec: str | None = None,
    phase_budgets: Mapping[str, float] | None = None,
    listen: int | str | None = None,
    nccl_ras: bool | None = None,
    join: str | os.PathLike[str] | None = None,
    job_id: str | None = None,
    on_diagnosis: Callable[[dict[str, Any]], object] | None = None,
) -> None:
    """Starts recording this process and its children, and a coordinator if the job has none.

    Safe to call more than once, and before or after `init_process_group`. It raises only for
    a bad option; if the agent cannot start, it warns and the job goes on.

    Args:
        stall_after: Seconds of waiting that make a hang. By default it adapts to the job.
        out: The folder for bundles; `hangdoctor-out` by default.
        on_hang: "report", or "kill" to end the job once the bundle is written.
        on_hang_exec: A shell command, run with the bundle's path as its last argument.
        phase_budgets: Seconds allowed for each named phase, in place of `stall_after`.
        listen: A port on loopback, or "HOST:PORT", at which the coordinator serves /healthz and /metrics.
        nccl_ras: Also ask NCCL's RAS service about a hung job. That has crashed jobs on some NCCL versions.
        join: How the nodes of a job meet: "auto" (under torchrun), "store", "off" or a directory that all share.
        job_id: Text that is equal on all nodes of this job and of no other, where the launcher gives none.
        on_diagnosis: Called in this process, on a thread of its own, with each fault as `--json` gives it
            and the bundle's path under "bundle".
    """
    from hangdoctor.agent import guard
    from hangdoctor.journal.options import checked

    options = checked(stall_after, out, on_hang, on_hang_exec, phase_budgets, listen, nccl_ras, join, job_id)
    if on_diagnosis is not None and not callable(on_diagnosis):
        raise ValueError(f"on_diagnosis must be a function that takes one argument; got {on_diagnosis!r}")
    with guard.guarded():
        import json
        import os

        from hangdoctor.agent import startup

        if options:  # for a plugin to hand on to other nodes, also from a child of this process
            earlier = json.loads(os.environ.get("HANGDOCTOR_KEYWORDS") or "{}")
            os.environ["HANGDOCTOR_KEYWORDS"] = json.dumps(earlier | options)
        startup.enable(options, on_diagnosis)


def progress(done: int = 1, *, pending: int | None = None) -> None:
    """Records `done` units of useful work since the last call, and the requests still unanswered."""
    if marks is not None:
        marks.progress(done, pending)


def phase(name: str, *, timeout: float | None = None) -> AbstractContextManager[None]:
    """Names what the rank is doing. Peers may wait `timeout` seconds for it before that is a hang."""
    return _NOTHING if marks is None else marks.phase(name, timeout)


def idle() -> AbstractContextManager[None]:
    """Marks a wait for work, which is not a hang."""
    return _NOTHING if marks is None else marks.idle()


def note(**facts: object) -> None:
    """Keeps small facts about this step: numbers, booleans and short strings."""
    if marks is not None:
        marks.note(facts)
