"""Processes with an agent, as the coordinator follows them."""

import os
import shutil
import signal
import time

from support.in_job import ready

import hangdoctor
from hangdoctor.collectors.journals.folder_listing import FolderListing
from hangdoctor.model.clock import SYSTEM_CLOCK
from hangdoctor.monitor.registry import Registry
from hangdoctor.monitor.settings import Settings
from hangdoctor.monitor.tracked_process import TrackedProcess


def test_agent_is_asked_long_after_the_last_poll_unless_it_is_stopped(start):
    def job():
        hangdoctor.enable(stall_after=1000)
        hangdoctor.progress(1, pending=0)
        ready(0)
        time.sleep(999)

    job = start(job, 1, launcher=None, run=None).settle()
    (journal,) = job.journals.glob(f"{job.process.pid}-*.journal")
    process = TrackedProcess(journal, SYSTEM_CLOCK)
    time.sleep(1)  # like a slow collection
    job.wait_for(process.ask)
    os.kill(job.process.pid, signal.SIGSTOP)
    job.wait_for(lambda: process.ask() is None)
    process.discard(keep_files=True)


def test_light_poll_follows_progress_and_loses_no_phase(start):
    def job():
        hangdoctor.enable(stall_after=1000)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        hangdoctor.progress(1, pending=0)
        ready(0)
        signal.sigwait([signal.SIGUSR1])
        with hangdoctor.phase("save", timeout=60):
            hangdoctor.progress(1, pending=0)
            signal.sigwait([signal.SIGUSR1])
            hangdoctor.progress(1, pending=0)
            os._exit(0)

    job = start(job, 1, launcher=None, run=None).settle()
    (journal,) = job.journals.glob(f"{job.process.pid}-*.journal")
    process = TrackedProcess(journal, SYSTEM_CLOCK)
    assert not process.poll_lightly()
    before_ns = process.progressed_ns
    os.kill(job.process.pid, signal.SIGUSR1)
    job.wait_for(process.poll_lightly)
    assert process.progressed_ns > before_ns
    process.poll(may_be_traced=False)
    assert [phase.name for phase in process.phases] == ["save"]
    os.kill(job.process.pid, signal.SIGUSR1)
    job.wait_for(process.exit.ending)
    assert not process.poll_lightly()  # its last step must not hide its end
    process.discard(keep_files=True)


def test_rank_that_starts_after_the_folder_was_listed_is_in_the_same_refresh(start, tmp_path):
    def job(rank):
        ready(rank)
        time.sleep(999)

    job = start(job, 2, run=["--stall-after=1000"])
    pids, folder = job.pids, tmp_path / "copies"
    first, second = (next(job.journals.glob(f"{pid}-*.journal")) for pid in pids)
    folder.mkdir()
    shutil.copy(first, folder)
    listing, registry = FolderListing(folder).refresh(), Registry(folder, SYSTEM_CLOCK, print)
    shutil.copy(second, folder)
    registry.refresh(listing, Settings())
    assert [sorted(rank.pid for rank in each.target.ranks) for each in registry.jobs] == [sorted(pids)]
    registry.discard_all(keep_files=True)
