"""A call that several sources saw appears once."""

from hangdoctor.journal.join import join
from hangdoctor.model.operations import Group, Operation


def seen(source, seq, at_ns, state="unknown", name="all_reduce", thread=7, **more):
    return Operation(name, 1, seq, state, at_ns, source=source, thread=thread, **more)


def joined(*operations, sources=("python", "flight_recorder"), on_device=True):
    group = Group(1, "0", (0, 1), on_device=on_device)
    by_source = {source: [op for op in operations if op.source == source] for source in sources}
    return group, join({1: group}, by_source, {}, set())


def test_entry_made_during_a_call_gives_it_its_position_and_state():
    group, (call,) = joined(
        seen("python", 9, 100, name="reduce_scatter_tensor", returned_ns=200),
        seen("flight_recorder", 4, 150, "issued", timeout_s=600.0),
    )
    assert (call.source, call.seq, call.state, call.timeout_s) == ("python", 4, "issued", 600)
    assert (call.name, call.recorded_as) == ("reduce_scatter_tensor", "all_reduce")
    assert (group.issued, group.numbering) == (4, "recorder")


def test_entries_of_another_thread_or_after_the_return_stay_apart():
    _, operations = joined(
        seen("python", 1, 100, returned_ns=200),
        seen("flight_recorder", 1, 120),
        seen("flight_recorder", 2, 150, thread=8),
        seen("flight_recorder", 3, 250),
    )
    assert [(op.source, op.seq) for op in operations] == [("python", 1), ("flight_recorder", 2), ("flight_recorder", 3)]


def test_entry_that_retired_without_completing_does_not_finish_the_call():
    _, (call,) = joined(seen("python", 1, 100, returned_ns=200), seen("flight_recorder", 1, 150, "unknown"))
    assert call.state == "unknown"


def test_with_no_recorder_the_backend_counts():
    group, (call,) = joined(seen("python", 9, 100, returned_ns=200))
    assert (group.numbering, call.seq) == ("backend", 9)


def test_third_source_joins_calls_from_python_and_from_cpp():
    group, operations = joined(
        seen("python", 1, 100, returned_ns=200),
        seen("flight_recorder", 1, 120),
        seen("third", None, 130, "finished", name="launch", finished_ns=135),
        seen("flight_recorder", 2, 300, "issued"),
        seen("third", None, 310, "finished", finished_ns=315),
        seen("third", None, 400),
        sources=("python", "flight_recorder", "third"),
    )
    assert [(op.source, op.seq, op.state, op.finished_ns, op.recorded_as) for op in operations] == [
        ("python", 1, "finished", 135, ""),
        ("flight_recorder", 2, "finished", 315, ""),
        ("third", None, "unknown", 0, ""),
    ]
    assert group.issued == 2


def test_call_that_was_parted_from_its_wait_does_not_hide_later_entries():
    _, operations = joined(seen("python", 1, 100), seen("flight_recorder", 1, 120), seen("flight_recorder", 2, 250))
    assert [(op.source, op.seq) for op in operations] == [("python", 1), ("flight_recorder", 2)]


def test_blocked_call_does_not_hide_entries_of_other_groups_that_have_no_thread():
    groups = {1: Group(1, "0", (0, 1)), 2: Group(2, "1", (0, 1), on_device=True)}
    entry = Operation("all_reduce", 2, 1, "issued", 150, source="flight_recorder")
    operations = join(groups, {"python": [seen("python", 1, 100, "blocked")], "flight_recorder": [entry]}, {}, set())
    assert [(op.group, op.state) for op in operations] == [(1, "blocked"), (2, "issued")]


def test_call_that_still_blocks_owns_all_later_entries_of_its_thread():
    entries = seen("flight_recorder", 1, 120), seen("flight_recorder", 2, 250)
    _, (call,) = joined(seen("python", 1, 100, "blocked"), *entries)
    assert (call.source, call.seq) == ("python", 1)
