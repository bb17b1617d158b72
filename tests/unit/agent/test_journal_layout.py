"""Journal format 1 is released, so none of its bytes may move."""

import struct

import pytest

from hangdoctor.collectors.flight_recorder.recorder_layout import RecorderLayout
from hangdoctor.journal import layout
from hangdoctor.journal.file import Header
from hangdoctor.journal.records import Record

RELEASED_RECORDS = {
    "HEADER": "<8sII10Qq8I9Q",
    "COUNTERS": "<2q16Q",
    "SAMPLE": "<2Q2q16Q",
    "OP": "<8Q6IiihHI88s",
    "GROUP": "<II6QII256s192s",
    "LINK": "<IIiiQ",
    "STREAM": "<Q16sii5Q",
    "CUDA_EVENT": "<4Q",
    "EVENT": "<QI4x",
}


@pytest.mark.parametrize("name", RELEASED_RECORDS)
def test_records_unpack_as_released(name):
    released = struct.Struct(RELEASED_RECORDS[name])
    content = bytes(128 + index % 127 for index in range(released.size))
    assert getattr(layout, name).unpack(content) == released.unpack(content)


def test_regions_start_where_they_were_released():
    starts = {name: value.start for name, value in vars(layout).items() if isinstance(value, layout.Region)}
    assert starts == {
        "HEADER_AT": 0,
        "COUNTERS_AT": 208,
        "LOSSES_AT": 352,
        "CALL_LOG_COUNTS_AT": 368,
        "CONTROL_AT": 512,
        "TRANSFERS_POSTED_AT": 1016,
        "TRANSFERS": 1024,
        "IDENTITY": 4096,
        "EXCEPTIONS": 12288,
        "SETUP": 45056,
        "PHASES": 176128,
        "NOTES": 208896,
        "HANDLED": 339968,
        "SAMPLES": 372736,
        "STREAMS": 475136,
        "GROUPS": 606784,
        "LINKS": 868928,
        "TAP_OPEN": 893504,
        "RECORDER_OPEN": 991808,
        "TAP_RING": 1090112,
        "RECORDER_RING": 1876544,
        "SPILL": 2269760,
        "TEXT": 2400832,
        "CALL_DIGESTS": 2925120,
        "KNOWN_CALLS": 3007040,
        "CALL_DESCRIPTIONS": 3072576,
        "CALL_LOG": 3596864,
        "RECORDER_LOG_COUNTS_AT": 384,
        "SPLITS_LOG_COUNTS_AT": 400,
        "RECORDER_DIGESTS": 5694016,
        "RECORDER_KNOWN_CALLS": 5775936,
        "RECORDER_DESCRIPTIONS": 5792320,
        "RECORDER_LOG": 5923392,
        "GROUP_PLACES": 6709824,
        "SPLITS_DIGESTS": 6713920,
        "SPLITS_KNOWN_CALLS": 6795840,
        "SPLITS_DESCRIPTIONS": 6799936,
        "SPLITS_LOG": 7324224,
    }
    assert (layout.CUDA_EVENTS[0].start, layout.HELPER_SIZE, layout.SIZE_WITHOUT_CALL_LOG) == (475712, 45056, 2925120)
    assert [layout.CONTROL.offset_of(field) for field in layout.CONTROL.fields] == [0, 4, 8, 12, 16, 20, 24, 88]


def test_typed_views_name_the_fields_in_the_layouts_order():
    *scalars, _posted = layout.HEADER.fields
    assert list(Header._fields[: -layout.RING_COUNT]) == scalars
    assert list(Record._fields) == list(layout.OP.fields)
    assert list(RecorderLayout._fields) == list(layout.RECORDER_LAYOUT.fields)
