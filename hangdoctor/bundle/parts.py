"""One node's evidence, as it travels to the node that joins them."""

import zlib

import msgspec

from hangdoctor.model.snapshot import Snapshot


def encode_part(snapshot: Snapshot) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(snapshot), 1)


def decode_part(content: bytes) -> Snapshot:
    return msgspec.msgpack.decode(zlib.decompress(content), type=Snapshot)
