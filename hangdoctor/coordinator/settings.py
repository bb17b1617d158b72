"""The coordinator's options. A flag of `run` beats a keyword of enable(), which beats the environment."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from hangdoctor.journal.options import checked

DEFAULT_OUT = "hangdoctor-out"


class Settings(msgspec.Struct):
    stall_after: float | None = None
    out: str = DEFAULT_OUT
    on_hang: str = "report"
    on_hang_exec: str | None = None
    phase_budgets: dict[str, float] = {}
    listen: str | None = None
    nccl_ras: bool = False
    join: str | None = None
    job_id: str | None = None


def parse_budgets(pairs: Iterable[str]) -> dict[str, str]:
    budgets = {}
    for pair in pairs:
        name, equals, budget = pair.strip().rpartition("=")
        if not (name and equals):
            raise ValueError(f"a phase budget is NAME=SECONDS, such as checkpoint=600; got {pair!r}")
        budgets[name] = budget
    return budgets


def from_environment(environment: Mapping[str, str] = os.environ) -> tuple[dict[str, object], list[str]]:
    """Returns the good options, and a complaint for each bad one."""
    options, complaints = {}, []
    for name in Settings.__struct_fields__:
        variable = f"HANGDOCTOR_{name.upper()}"
        if text := environment.get(variable):
            try:
                value: Any = parse_budgets(text.split(",")) if name == "phase_budgets" else text
                options.update(checked(**{name: value}))
            except ValueError as error:
                complaints.append(f"{variable}: {error}")
    return options, complaints


def merge(layers: Iterable[Mapping[str, Any]]) -> Settings:
    """Later layers win."""
    options: dict[str, Any] = {}
    for layer in layers:
        budgets = {**options.get("phase_budgets", {}), **layer.get("phase_budgets", {})}
        options = {**options, **layer, "phase_budgets": budgets}
    return msgspec.convert(options, Settings)
