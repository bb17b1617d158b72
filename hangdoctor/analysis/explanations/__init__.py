"""Why a culprit is where it is. Each explanation is a small rule with its evidence and advice."""

from collections.abc import Iterator

from hangdoctor.analysis import hardware
from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.explanations import children, endings, interpreter, kernel, locks, shortages
from hangdoctor.analysis.explanations.subject import Explanation, Subject
from hangdoctor.analysis.job import Job, SharedGroup

__all__ = ["Explanation", "explain_ranks"]

_PROCESS_RULES = (*interpreter.RULES, *locks.RULES, *kernel.RULES)
_RANK_RULES = (*endings.RULES, *interpreter.RANK_RULES, *_PROCESS_RULES, *shortages.RULES)
_MAX_RANKS = 4
_MAX_GENERATIONS = 3


def _follow_children(subject: Subject, generation: int = 1) -> Iterator[Explanation]:
    for explanation, child in children.awaited(subject) if generation <= _MAX_GENERATIONS else ():
        yield explanation
        if child:
            yield from filter(None, (rule(child) for rule in _PROCESS_RULES))
            yield from _follow_children(child, generation + 1)


def explain_ranks(
    job: Job, numbers: list[int], group: SharedGroup | None, exited: bool = False, in_step: bool = True
) -> Iterator[Explanation]:
    """With `in_step`, their peers wait for them inside a step."""
    rules = endings.EXIT_RULES if exited else (*_RANK_RULES, *(interpreter.STEP_RULES if in_step else ()))
    for number in numbers[:_MAX_RANKS]:
        rank = job.members[number]
        subject = Subject(job, rank, rank.process, rank.working_stack(group), words.capital(rank.name))
        yield from hardware.gpu_faults(job, rank)
        yield from filter(None, (rule(subject) for rule in rules))
        if not exited:
            yield from _follow_children(subject)
