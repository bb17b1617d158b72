"""When the coordinator reads only the counters of a job, and when it takes a full look."""

import pytest

from hangdoctor.cli.coordinate import TerminalRenderer
from hangdoctor.journal import launch
from hangdoctor.monitor.coordinator import _LIGHT_TICKS, Coordinator
from hangdoctor.monitor.registry import Registry


@pytest.fixture
def is_next_tick_full(tmp_path, monkeypatch):
    coordinator, full_ticks = Coordinator(tmp_path, -1, None, TerminalRenderer()), []
    monkeypatch.setattr(Registry, "refresh", lambda *arguments: full_ticks.append(True))

    def tick(shows_only_progress=True):
        monkeypatch.setattr(Registry, "poll_lightly", lambda *arguments: shows_only_progress)
        full_ticks.clear()
        coordinator._tick()
        return bool(full_ticks)

    return tick


def test_job_that_only_progresses_still_gets_a_full_tick_at_intervals(is_next_tick_full):
    period = [True, *[False] * _LIGHT_TICKS]
    assert [is_next_tick_full() for _ in 3 * period] == 3 * period


def test_anything_but_progress_gets_a_full_tick_at_once(is_next_tick_full):
    assert [is_next_tick_full(progresses) for progresses in (True, True, False, True)] == [True, False, True, False]


def test_failed_task_that_holds_its_exit_is_released_in_the_next_tick(is_next_tick_full, tmp_path):
    (hold := tmp_path / f"4321-1{launch.EXIT_HOLD}").touch()
    assert [is_next_tick_full(), is_next_tick_full()] == [True, False] and hold.exists()
    hold.write_bytes(b"\1")
    assert is_next_tick_full() and not hold.exists()
