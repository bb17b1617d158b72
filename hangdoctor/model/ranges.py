"""Sets of ranks, as people write them."""

from collections.abc import Iterable

_MAX_RUNS = 8


def fold(ranks: Iterable[int]) -> str:
    """`0-3, 7`. A long list is cut short, since the JSON has it whole."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    shown = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:_MAX_RUNS])
    hidden = sum(map(len, runs[_MAX_RUNS:]))
    return f"{shown} and {hidden} more" if hidden else shown


def name_ranks(ranks: Iterable[int]) -> str:
    distinct = set(ranks)
    return f"rank{'' if len(distinct) == 1 else 's'} {fold(distinct)}"
