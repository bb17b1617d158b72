"""A dump reads the same whether or not its repeated entries are taken out before it is unpickled."""

import pickle
import random

import pytest
from support.dumps import called_from, dump, entry, reductions

from hangdoctor.model.errors import InputError
from hangdoctor.readers.flight_recorder import dump_parser

GROUPS = {"0": range(4)}


def outcome(content):
    try:
        return dump_parser.parse(content)
    except InputError as error:
        return type(error)


def outcome_when_whole(content):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dump_parser, "without_repeats", lambda *arguments: None)
        return outcome(content)


def unpickled_count(content):
    found = dump_parser._load_distinct(content)
    return found and len(found[0]["entries"])


def steps(count):
    frames, entries = [called_from(line) for line in range(3)], []
    for n in range(count):
        times = {"time_discovered_started_ns": 10**18 + n, "duration_ms": n / 7}
        entries.append(entry(n, "0", "nccl:all_reduce", n + 1, over=n < count - 2, frames=frames[n % 3], **times))
    return [each | {"process_group": ("0", "default_pg")} for each in entries]


def test_only_distinct_entries_are_unpickled():
    content = pickle.dumps(dump(steps(2500), GROUPS), 2)
    assert unpickled_count(content) == 3 + 3 + 2  # the first of each site holds its frames, and the last two are open
    assert outcome(content) == outcome_when_whole(content)
    assert list(outcome(content).columns.seqs) == list(range(1, 2501))


@pytest.mark.parametrize("number", [0, 255, 256, 65535, 65536, 2**31 - 1, 2**31, 2**39, 2**63 - 1, -1, -(2**31) - 1])
def test_number_of_each_width(number):
    entries = steps(12)
    entries[8]["time_created_ns"] = number
    assert outcome(pickle.dumps(dump(entries, GROUPS), 2)).columns.times[8] == number


@pytest.mark.parametrize("value", [None, 1.5, "7", [7], 2**63, ...])
def test_repeated_entry_with_a_wrong_or_no_number_is_refused(value):
    content = dump(steps(12), GROUPS)
    content["entries"][8]["record_id"] = value
    if value is ...:
        del content["entries"][8]["record_id"]
    assert outcome(pickle.dumps(content, 2)) is dump_parser.DamagedFile


def test_sends_that_completed_at_once_are_told_from_others():
    took_ns = [10, 10**7, 10, 10, 10**7, 10**7]
    sends = [
        entry(n, "0", "nccl2:send 0->1", 0, over=True, p2p=n + 1, time_discovered_completed_ns=10**18 + n + ns)
        for n, ns in enumerate(took_ns)
    ]
    content = pickle.dumps(dump(sends, GROUPS), 2)
    assert unpickled_count(content) < len(sends)
    assert [each.completed_at_once for each in outcome(content).columns.entries(range(6))] == [n == 10 for n in took_ns]


def test_object_that_a_repeated_entry_shares_with_a_later_one():
    entries = steps(12)
    entries[11]["output_sizes"] = entries[8]["input_sizes"]
    content = pickle.dumps(dump(entries, GROUPS), 2)
    assert unpickled_count(content) is None
    assert len(outcome(content).columns.kinds) == 12


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("count", [0, 1, 2, 1001])
def test_dump_that_python_has_saved_again(protocol, count):
    content = pickle.dumps(dump(reductions(count, count - 1), GROUPS), protocol)
    assert outcome(content) == outcome_when_whole(content) and len(outcome(content).columns.kinds) == count


def test_damaged_pickle_is_refused_or_reads_as_it_does_whole():
    content, chance, readable = pickle.dumps(dump(steps(12), GROUPS), 2), random.Random(0), 0
    for _ in range(3000):
        at = chance.randrange(len(content))
        changed = content[:at] + bytes([chance.choice(content)]) + content[at + 1 :]
        for damaged in (content[:at], changed, content[:at] + content[at + 1 :]):
            if unpickled_count(damaged) is not None and isinstance(read := outcome(damaged), dump_parser.Dump):
                readable += 1
                assert read == outcome_when_whole(damaged), at
    assert readable > 100
