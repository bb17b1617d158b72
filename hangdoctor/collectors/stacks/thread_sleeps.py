"""What could wake each Python thread of a rank, for the verdicts that come before the threshold."""

import signal
from collections.abc import Iterator

from hangdoctor.collectors.deadline import Deadline
from hangdoctor.collectors.proc.process_waits import ProcessWaits
from hangdoctor.collectors.proc.sleeps import takes_signals, thread_age_s
from hangdoctor.collectors.source import Result, Source, Stage, Target, Update
from hangdoctor.collectors.stacks.tickers import only_ticks
from hangdoctor.model.snapshot import Process

# A handler can set an event, but only an exception ends a time.sleep. A DataLoader handles SIGCHLD in any job.
_ENDS_NO_SLEEP = (signal.SIGCHLD, signal.SIGWINCH)


class ThreadSleeps(Source):
    name = "how long threads sleep"
    stages = (Stage.SAMPLE, Stage.FULL)

    def select(self, target: Target) -> list[Process]:
        """Nothing else rests on it, so it is read only where an early verdict is possible."""
        may_be_early = target.snapshot.thresholds.confirm_after_s
        return [process for process in target.snapshot.ranks if may_be_early and not process.ending]

    def collect(self, target: Target, deadline: Deadline) -> Iterator[Result]:
        waits = ProcessWaits([process.pid for process in target.processes])
        for process in target.processes:
            for stack in process.stacks:
                if not (tid := process.tid_of(stack)):
                    continue
                if (sleep := waits.read(process.pid, tid)).sleeps_s:
                    ignored = () if sleep.on_futex else _ENDS_NO_SLEEP
                    has_handlers = stack.is_main and takes_signals(process.pid, ignored)  # they run on that thread
                    yield Update(stack, **sleep._asdict(), takes_signals=has_handlers)
                yield Update(stack, age_s=thread_age_s(process.pid, tid), only_ticks=only_ticks(process.pid, stack))
