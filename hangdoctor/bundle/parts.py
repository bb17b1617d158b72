"""One node's evidence, encoded for sending to the node that merges all parts."""

import zlib

import msgspec
from msgspec.structs import replace

from hangdoctor.bundle.packing import Pack, Unpacker, pack
from hangdoctor.bundle.trimming import WHOLE_UP_TO, trimmed
from hangdoctor.model.errors import UnreadablePart
from hangdoctor.model.snapshot import Snapshot

_MAX_BYTES = 128 << 20
_DECODER = msgspec.msgpack.Decoder(tuple[Snapshot, Pack])


def encode_whole(snapshot: Snapshot) -> bytes:
    return zlib.compress(msgspec.msgpack.encode((replace(snapshot, processes=[]), pack(snapshot.processes))), 1)


def encode_part(snapshot: Snapshot) -> bytes:
    """The more ranks the job has, the less of each one's history it holds."""
    return encode_whole(trimmed(snapshot, max((process.world_size or 0 for process in snapshot.processes), default=0)))


def _expanded(content: bytes) -> bytes:
    stream = zlib.decompressobj()
    expanded = stream.decompress(content, _MAX_BYTES)
    if not stream.eof:
        raise ValueError(
            f"it expands to more than {_MAX_BYTES >> 20} MB" if stream.unconsumed_tail else "it is truncated"
        )
    return expanded


def decode_part(content: bytes) -> Snapshot:
    try:
        snapshot, packed = _DECODER.decode(_expanded(content))
        snapshot.processes = Unpacker().unpack(packed)
    except (zlib.error, msgspec.DecodeError, ValueError, RecursionError) as error:
        raise UnreadablePart(f"a node's part cannot be read ({error})") from None
    return snapshot


def shrink(snapshot: Snapshot, ranks: int) -> Snapshot:
    """Trims a complete part before it is merged with others into a snapshot of about `ranks` ranks."""
    if ranks <= WHOLE_UP_TO:
        return snapshot
    return replace(snapshot, processes=Unpacker().unpack(pack(trimmed(snapshot, ranks).processes)))
