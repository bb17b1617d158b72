"""Copies of a call log that the C core overwrites. The job makes them itself, so that the test sets the clock."""

import os

import torch
import torch.distributed as dist

from hangdoctor.journal import layout

TICKS, CALLS_A_TICK, WRONG_AT = 24, layout.CALL_LOG.slots // 8, 1000


def test_copies_are_kept_only_while_the_log_would_wrap_too_soon(start):
    def job(rank, ticks, calls_a_tick, wrong_at):
        from pathlib import Path

        from torch.testing._internal.distributed.fake_pg import FakeStore

        from hangdoctor.journal import records
        from hangdoctor.journal.call_log_history import COPIES_PER_NODE, CallLogHistories
        from hangdoctor.journal.file import JournalFile

        dist.init_process_group("fake", FakeStore(), rank=0, world_size=2)
        group, usual, wrong = dist.new_group(), [torch.ones(4)], [torch.ones(5)]
        file = JournalFile(next(Path(os.environ["HANGDOCTOR_TMPDIR"]).glob(f"*/*/{os.getpid()}-*.journal")))
        nodes = {"fast": (0.2, 1), "slow": (2.0, 1), "crowded": (0.2, COPIES_PER_NODE), "later": (0.2, 1)}
        histories = {name: CallLogHistories() for name in nodes}
        for tick in range(ticks):
            for name, (tick_s, ranks) in nodes.items():
                histories[name].refresh(dict.fromkeys(range(ranks), file), 10, tick * tick_s)
            for position in range(tick * calls_a_tick + 1, (tick + 1) * calls_a_tick + 1):
                group.allreduce(wrong if position == wrong_at else usual)
        histories["later"].refresh({0: file}, 10, 60)
        view = max(records.read_groups(file, file.header()).items())[1].group

        def read(log):
            known, excerpt = log.range(1, ticks * calls_a_tick), log.excerpt(wrong_at, 256)
            odd = [at for at, index in known.calls.items() if known.distinct[index].inputs[0].shape == (5,)]
            return len(known.calls), odd, excerpt and [len(excerpt.calls), excerpt.calls[-1].seq]

        return {name: read(history.log(0, file, view)) for name, history in histories.items()}

    (read,) = start(job, 1, init=False, park=True, ticks=TICKS, calls_a_tick=CALLS_A_TICK, wrong_at=WRONG_AT).results()
    assert read["fast"] == [TICKS * CALLS_A_TICK, [WRONG_AT], [256, WRONG_AT]]
    assert read["slow"] == read["later"] == [layout.CALL_LOG.slots - 1, [], None]
    assert layout.CALL_LOG.slots < read["crowded"][0] < 2 * layout.CALL_LOG.slots
