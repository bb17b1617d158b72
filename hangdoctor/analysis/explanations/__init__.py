"""Why a culprit is where it is. Each explanation is a small rule with its evidence and advice."""

from collections.abc import Iterator

from hangdoctor.analysis.explanations import endings, interpreter
from hangdoctor.analysis.explanations.subject import Explanation, Subject
from hangdoctor.analysis.job import Job, SharedGroup

__all__ = ["Explanation", "explain_ranks"]

_STUCK_RULES = (*endings.RULES, *interpreter.RULES)
_MAX_RANKS = 4


def explain_ranks(
    job: Job, numbers: list[int], group: SharedGroup | None, exited: bool = False
) -> Iterator[Explanation]:
    for number in numbers[:_MAX_RANKS]:
        rank = job.ranks[number]
        subject = Subject(job, rank, rank.process, rank.stack(rank.lanes_of(group)[0]), f"Rank {number}")
        for rule in endings.EXIT_RULES if exited else _STUCK_RULES:
            if explanation := rule(subject):
                yield explanation
