"""The exchange between nodes, on a real TCPStore and a real directory, with simulated ranks."""

import os
import signal
import time
from datetime import timedelta

import msgspec
import psutil
import pytest
from support.jobs import cli, wait_for
from torch.distributed import TCPStore

from hangdoctor.coordinator.nodes import mailroom
from hangdoctor.coordinator.nodes.directory import DirectoryExchange
from hangdoctor.coordinator.nodes.mailroom import Mailroom
from hangdoctor.coordinator.nodes.meeting import CannotMeet, Site, Venue, find_venue
from hangdoctor.coordinator.nodes.messages import Alarm, Standing
from hangdoctor.coordinator.nodes.schedule import Schedule
from hangdoctor.coordinator.nodes.sealing import Seal
from hangdoctor.coordinator.settings import Settings
from hangdoctor.model.exchange import Meeting

SECRET = b"a secret of the user's"
JOB = "0" * 24
TORCHRUN = {"MASTER_ADDR": "node0", "MASTER_PORT": "29500", "GROUP_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "a"}


def store(port=0):
    return TCPStore("127.0.0.1", port, is_master=not port, timeout=timedelta(seconds=20), wait_for_workers=False)


@pytest.fixture
def open_mailroom():
    opened = []

    def open_one(scheme, place, is_host, secret=SECRET):
        opened.append(Mailroom(Venue(scheme, Meeting(str(place), JOB, is_host), JOB, secret, 0.05)))
        opened[-1].follow("news")
        return opened[-1]

    yield open_one
    for room in opened:
        room.close([], 5)


def heard(room):
    return [letter.content for letter in room.letters("news").values()]


def test_store_keeps_strangers_out_and_outlives_the_jobs_own(open_mailroom, monkeypatch):
    job_store = store()
    first, second = (open_mailroom("store", f"127.0.0.1:{job_store.port}", is_host) for is_host in (True, False))
    first.post("news", b"a stack of rank 0")
    wait_for(lambda: heard(second) == [b"a stack of rank 0"], lambda: first.problem + second.problem)
    assert not job_store.check([f"hangdoctor/{JOB}/secret"])
    stranger, key = store(int(job_store.get(f"hangdoctor/{JOB}/port"))), f"news/{first.sender}"
    del job_store

    recorded = stranger.get(key)
    assert b"stack" not in recorded
    first.post("news", b"later")
    wait_for(lambda: heard(second) == [b"later"])
    stranger.set(key, recorded)
    stranger.set("news/copy", recorded)
    stranger.set("news/forged", Seal(b"a guess at the secret", JOB).close("news", "forged", 99, b"kill"))
    stranger.set("news/short", b"\x80\x04")
    stranger.append("news", b"copy forged short missing \xff ")
    second.flush(60)
    assert heard(second) == [b"later"] and not second.problem

    first.period_s = 1000  # or it would be the first to give up, and end the store
    first.flush(60)
    monkeypatch.setattr(mailroom, "_CALL_S", 1.0)
    hosting, calling = (psutil.Process(room._courier._process.pid) for room in (first, second))
    hosting.send_signal(signal.SIGSTOP)
    wait_for(lambda: second.problem and not calling.is_running())


@pytest.mark.parametrize("secrets, is_heard", [((None, None), True), ((SECRET, SECRET[::-1]), False)])
def test_directory_hands_a_secret_over_unless_the_user_gave_one(open_mailroom, tmp_path, secrets, is_heard):
    first, second = (open_mailroom("file", tmp_path, index == 0, secret) for index, secret in enumerate(secrets))
    first.post("news", b"a stack")
    (path,) = wait_for(lambda: list(tmp_path.glob(f"*/news/{first.sender}")))
    second.flush(60)
    assert heard(second) == [b"a stack"] * is_heard
    assert b"stack" not in path.read_bytes() and path.stat().st_mode & 0o077 == 0


def test_directory_forgets_only_its_own_abandoned_jobs(tmp_path):
    old, recent, foreign = (
        tmp_path / name for name in (f"hangdoctor-job-{'a' * 24}", f"hangdoctor-job-{'b' * 24}", "x")
    )
    for folder in (old, recent, foreign):
        (folder / "orders").mkdir(parents=True)
        for path in [folder] if folder == recent else [folder, folder / "orders"]:
            os.utime(path, (0, 0))
    DirectoryExchange(Meeting(str(tmp_path), JOB, True))
    assert [folder.exists() for folder in (old, recent, foreign)] == [False, True, True]


def test_unknown_scheme_is_a_problem_that_can_be_told(open_mailroom):
    room = open_mailroom("pigeon", "loft", True)
    assert wait_for(lambda: room.problem) == "no plugin provides pigeon://"


def venue(environment, ranks=(0,), **options):
    return find_venue(Site(environment, ranks, 2, "", 10.0), msgspec.convert(options, Settings))


def test_where_nodes_meet():
    assert venue(TORCHRUN).meeting[::2] == ("node0:29500", True) and not venue(TORCHRUN, (1,)).meeting.is_host
    assert venue(TORCHRUN, join="off") is None and venue({**TORCHRUN, "GROUP_WORLD_SIZE": "1"}, join="/shared") is None
    slurm = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NNODES": "2"}
    assert venue(slurm) is None and venue(slurm, (0, 1), join="/shared") is None
    others = [slurm, {**slurm, "SLURM_STEP_ID": "1"}, TORCHRUN]
    others += [{**TORCHRUN, name: "1"} for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")]
    assert len({venue(environment, join="/shared").meeting.job for environment in others}) == len(others)
    assert venue({**TORCHRUN, "TORCHELASTIC_RESTART_COUNT": "1"}) == venue(TORCHRUN)


def test_what_keeps_nodes_apart_is_said(monkeypatch):
    with pytest.raises(CannotMeet, match="set HANGDOCTOR_JOB_ID"):
        venue({}, join="/shared")
    with pytest.raises(CannotMeet, match="shared directory instead"):
        venue({}, join="store", job_id="a")
    monkeypatch.setenv("HANGDOCTOR_SECRET", "short")
    with pytest.raises(CannotMeet, match="at least 16"):
        venue(TORCHRUN)
    done = cli("run", "--join", "stor", "--", "true")
    assert done.returncode == 2 and "join must be auto, off, store or a shared directory" in done.stderr


def looks_in_an_hour(monkeypatch, standings_at, is_idle):
    schedule, looks = Schedule(), []
    for second in range(3600):
        monkeypatch.setattr(time, "monotonic", lambda now=second: now)
        if schedule.is_due(standings := standings_at(second), 15):
            looks.append(second)
            schedule.begin(standings)
            schedule.end(is_idle)
    monkeypatch.undo()
    return looks


def test_an_idle_server_is_rarely_asked_for_evidence(monkeypatch):
    def a_request_a_minute(second):
        return {"first": Standing(is_idle=True), "second": Standing(Alarm.DOUBT if second % 60 > 15 else Alarm.NONE)}

    assert len(looks_in_an_hour(monkeypatch, a_request_a_minute, is_idle=True)) <= 7


def test_the_end_of_an_excuse_calls_for_evidence_at_once(monkeypatch):
    def excused_until_1000(second):
        return {"first": Standing(quiet=second >= 1015), "second": Standing(Alarm.FAULT)}

    looks = looks_in_an_hour(monkeypatch, excused_until_1000, is_idle=False)
    assert 1015 in looks and len([second for second in looks if second < 1000]) < 25
