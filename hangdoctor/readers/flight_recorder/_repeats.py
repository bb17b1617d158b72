"""Python imports this only where native/repeats.c was not built. Every entry of a dump is then unpickled."""


def without_repeats(content: bytes, keys: tuple[bytes, ...], kept: int, /) -> tuple[bytes, int, bytearray] | None:
    """Leaves out of a pickle each entry that equals an earlier one, apart from the numbers under `keys`.

    Returns that pickle, how many entries it has, and a row of 64-bit integers for each original entry: its place in
    that pickle, then its numbers under the first `kept` keys. Returns None if the pickle is not laid out as torch's.
    """
    return None
