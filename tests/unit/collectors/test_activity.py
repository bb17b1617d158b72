"""What counts as activity between two readings of a process's counters."""

import os
import socket

import pytest

from hangdoctor.collectors.activity.amounts import Actor, Amount, TreeCounters, amounts_between
from hangdoctor.collectors.activity.counters import OpenFile, ProcessCounters, Totals
from hangdoctor.collectors.activity.history import ActivityHistory
from hangdoctor.collectors.activity.tcp_traffic import Traffic, read_tcp_traffic
from hangdoctor.collectors.engines.watchdogs import timeout_s
from hangdoctor.model.snapshot import Process
from hangdoctor.plugin import Watchdog

MAIN, MEGABYTE = 10, 10**6


def counters(totals=None, files=None, sockets=None, flushing=()):
    totals = totals or Totals()
    return ProcessCounters("python", totals, {MAIN: totals}, set(flushing), files or {}, sockets or {})


def in_one_second(after, before=None, children=({}, {}), flushed=0):
    readings = TreeCounters(0, before or counters(), children[0], 0), TreeCounters(1, after, children[1], flushed)
    return [amount for amount in amounts_between(*readings) if amount.quantity]


def test_large_writes_count_with_the_file_that_grew_most():
    files = {"/log": OpenFile(4000, True), "/model.pt": OpenFile(MEGABYTE, True), "/data": OpenFile(10**9, False)}
    after = counters(Totals(written=MEGABYTE, writes=10), files)
    assert in_one_second(after) == [Amount("writing", Actor(MAIN), MEGABYTE, "/model.pt")]


def test_log_lines_do_not_count_however_many_they_are():
    assert in_one_second(counters(Totals(written=MEGABYTE, writes=20_000))) == []


def test_thread_that_waits_for_its_data_to_reach_the_disk_counts_while_the_disk_moves():
    flushing = counters(flushing=[MAIN])
    assert in_one_second(flushing, flushing, flushed=MEGABYTE) == [Amount("writing", Actor(MAIN), MEGABYTE)]
    assert in_one_second(flushing, flushing) == []


def test_time_spent_waiting_for_a_core_counts_unless_the_thread_hardly_ran():
    assert in_one_second(counters(Totals(0.25, 0.75))) == [Amount("computing", Actor(MAIN), 1.0)]
    assert in_one_second(counters(Totals(0.01, 0.5))) == [Amount("computing", Actor(MAIN), 0.01)]


@pytest.mark.parametrize(("time_slices", "demand_s"), [(4, 0.91), (500, 0.01)])
def test_thread_that_always_waits_for_a_core_counts_unless_it_only_wakes_up(time_slices, demand_s):
    (amount,) = in_one_second(counters(Totals(0.01, 0.9, time_slices=time_slices)))
    assert amount.quantity == pytest.approx(demand_s)


def pool(each, size=20):
    threads = dict.fromkeys(range(1, size + 1), each)
    return counters(Totals(size * each.cpu_s))._replace(threads=threads)


@pytest.mark.parametrize(
    ("each", "cores"),
    [(Totals(0.01, 0.4), 1.0), (Totals(0.001, 0.4), 0.02), (Totals(0.004, 0.0), 0.08)],
    ids=["they compute on a loaded host", "they only wake up on a loaded host", "they mostly sleep"],
)
def test_threads_that_take_turns_count_as_one_that_never_sleeps(each, cores):
    assert sum(amount.quantity for amount in in_one_second(pool(each))) == pytest.approx(cores)


def test_rounding_of_the_total_is_not_taken_for_threads_that_have_ended():
    after = pool(Totals(0.01))
    assert Actor() not in [amount.actor for amount in in_one_second(after._replace(totals=Totals(0.21)))]
    assert Actor() in [amount.actor for amount in in_one_second(after._replace(totals=Totals(0.7)))]


@pytest.mark.parametrize(("segments", "counts"), [(700, True), (5000, False)])
def test_small_replies_do_not_count_however_many_they_are(segments, counts):
    after = counters(sockets={5: Traffic("store:443", received=MEGABYTE, segments_received=segments)})
    assert bool(in_one_second(after)) == counts


def test_socket_that_a_child_inherited_counts_once():
    before, after = (counters(sockets={5: Traffic("store:443", sent, 0)}) for sent in (0, MEGABYTE))
    amounts = in_one_second(after, before, children=({7: before}, {7: after}))
    assert amounts == [Amount("sending", Actor(), MEGABYTE, "store:443")]


@pytest.mark.parametrize(
    ("megabytes_each_second", "last_seen_s"),
    [([1, 1, 1], 3), ([1, 1, 0, 0], 2), ([0.01] * 9, None), ([0] * 9 + [0.2], None)],
)
def test_trickle_or_one_small_burst_is_no_activity(megabytes_each_second, last_seen_s):
    history = ActivityHistory()
    for second, megabytes in enumerate(megabytes_each_second, 1):
        history.add([Amount("writing", Actor(MAIN), megabytes * MEGABYTE)], 1, second, second)
    assert [activity.at_ns for activity in history.latest.values()] == ([last_seen_s] if last_seen_s else [])


def history_of(kind, *seconds):
    """Each second has the quantities of threads 1, 2 and so on."""
    history = ActivityHistory()
    for second, quantities in enumerate(seconds, 1):
        history.add([Amount(kind, Actor(tid), q) for tid, q in enumerate(quantities, 1)], 1, second, second)
    return [(activity.tid, activity.rate, activity.at_ns) for activity in history.latest.values()]


@pytest.mark.parametrize(("kind", "each"), [("computing", 0.03125), ("writing", 90_000)])
def test_members_of_a_pool_count_together(kind, each):
    assert history_of(kind, [each] * 32, [each] * 32) == [(1, 32 * each, 2)]


@pytest.mark.parametrize(("latest", "counts"), [([0, 0.6, 0.6], True), ([0.6, 0, 0.6], False)])
def test_work_that_begins_after_a_quiet_spell_counts_unless_it_comes_in_blips(latest, counts):
    assert bool(history_of("computing", *[[0]] * 8, *([cores] for cores in latest))) == counts


def test_pool_keeps_its_representative_while_that_does_its_share():
    assert history_of("computing", [0.2, 0.1, 0.1], [0.1, 0.1, 0.2]) == [(1, 0.4, 2)]
    assert history_of("computing", [0.2, 0.1, 0.1], [0.01, 0.19, 0.2]) == [(3, 0.4, 2)]


def test_pool_names_its_busiest_threads_and_not_those_that_only_wake_up():
    history = ActivityHistory()
    history.add([Amount("computing", Actor(tid), q) for tid, q in enumerate([0.01, 0.1, 0.2, 0.15], 1)], 1, 1, 1)
    assert [(activity.tid, activity.pool_tids) for activity in history.latest.values()] == [(3, (4, 2))]


@pytest.mark.parametrize("seconds", [([0.3, 0.3], [0.2, 0.2]), ([0.2, 0.2], [0.4, 0.4])])
def test_threads_that_spin_near_the_floor_never_look_as_if_they_had_stopped(seconds):
    assert {at_ns for _, _, at_ns in history_of("computing", *seconds)} == {2}


@pytest.mark.parametrize(
    ("cores", "since_s"), [([0] * 6 + [0.3, 1, 1], 7), ([1] * 9, 0), ([1, 1, 0, 1], 0), ([1] + [0] * 5 + [1, 1], 7)]
)
def test_activity_begins_where_a_long_pause_was_seen_to_end(cores, since_s):
    history = ActivityHistory()
    for second, quantity in enumerate(cores, 1):
        history.add([Amount("computing", Actor(MAIN), quantity)], 1, second, second * 10**9)
    assert [activity.since_ns for activity in history.latest.values()] == [since_s * 10**9]


def test_socket_counts_only_the_bytes_that_were_read():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        with server.accept()[0] as peer:
            peer.sendall(bytes(3000))
            client.recv(3000, socket.MSG_PEEK | socket.MSG_WAITALL)
            client.recv(1000)
            traffic = read_tcp_traffic()[os.fstat(client.fileno()).st_ino]
        assert traffic.peer == f"127.0.0.1:{server.getsockname()[1]}"
        assert (traffic.received, traffic.segments_received, traffic.segments_sent) == (1000, 1, 0)


@pytest.mark.parametrize(
    ("command", "environment", "seconds"),
    [
        ([], {}, 300),
        (["serve", "--limit", "40"], {}, 40),
        (["serve", "--limit=40"], {"LIMIT": "70"}, 40),
        ([], {"LIMIT": "70"}, 70),
        (["--limit", "soon"], {"LIMIT": "inf"}, 300),
    ],
)
def test_engine_timeout_follows_the_users_setting(command, environment, seconds):
    process = Process(1, 0, command=command, environment=environment)
    assert timeout_s(Watchdog("engine", 300, "LIMIT", "--limit"), [process]) == seconds
