"""Finds torch's Flight Recorders in a process, through the symbol tables of its libraries."""

import functools
import mmap
from pathlib import Path
from typing import NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from hangdoctor.collectors.deadline import Unavailable
from hangdoctor.collectors.recorder_layout import RecorderLayout, layout_of, torch_version
from hangdoctor.journal.layout import SOURCE_POINTER, SOURCE_REGISTRY

_CPU_LIBRARY = "libtorch_cpu.so"
_SYMBOLS = {
    _CPU_LIBRARY: {
        b"_ZZN4c10d14FlightRecorderIN3c105EventEE3getEvE8instance": SOURCE_POINTER,
        b"_ZZN4c10d17getFlightRecorderERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEE8registry": (
            SOURCE_REGISTRY
        ),
    },
    "libtorch_cuda.so": {b"_ZZN4c10d14FlightRecorderIN3c104cuda9CUDAEventEE3getEvE8instance": SOURCE_POINTER},
}
_SYMBOL_SIZE = 24


class Recorders(NamedTuple):
    layout: RecorderLayout
    sources: list[tuple[int, int]]
    """The kind and address of each variable that leads to a recorder."""


class TorchNotLoaded(Unavailable):
    pass


def loaded_torch_libraries(pid: int) -> dict[str, tuple[str, int]]:
    """The path and load address of each, by file name."""
    libraries: dict[str, tuple[str, int]] = {}
    with open(f"/proc/{pid}/maps", errors="surrogateescape") as maps:
        for line in maps:
            if "libtorch_" in line:
                span, _, offset, _, _, path = line.rstrip("\n").split(maxsplit=5)
                if int(offset, 16) == 0:
                    libraries.setdefault(Path(path).name, (path, int(span.partition("-")[0], 16)))
    return libraries


def _symbol_value(image: mmap.mmap, names: range, table: range, name: bytes) -> int | None:
    """Searches the bytes: parsing half a million symbols would take many seconds."""
    name_at = image.find(name + b"\0", names.start, names.stop)
    if name_at < 0:
        return None
    wanted = (name_at - names.start).to_bytes(4, "little")
    at = table.start - 1
    while (at := image.find(wanted, at + 1, table.stop)) >= 0:
        if (at - table.start) % _SYMBOL_SIZE == 0:
            return int.from_bytes(image[at + 8 : at + 16], "little")
    return None


@functools.cache
def _offsets(path: Path, name: str, inode: int) -> list[tuple[int, int]]:
    with path.open("rb") as file:
        elf = ELFFile(file)
        symbols = elf.get_section_by_name(".symtab")
        if symbols is None:
            raise Unavailable(f"{name} is stripped of its symbols")
        table, names = (
            range(section["sh_offset"], section["sh_offset"] + section["sh_size"])
            for section in (symbols, elf.get_section(symbols["sh_link"]))
        )
        lowest = min(segment["p_vaddr"] for segment in elf.iter_segments("PT_LOAD"))
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:
            values = {_symbol_value(image, names, table, symbol): kind for symbol, kind in _SYMBOLS[name].items()}
    return [(kind, value - lowest) for value, kind in values.items() if value]


def find_recorders(pid: int) -> Recorders:
    libraries = loaded_torch_libraries(pid)
    if _CPU_LIBRARY not in libraries:
        raise TorchNotLoaded("the process has not loaded torch, or torch was replaced on disk since")
    torch = _as_seen_by(pid, libraries[_CPU_LIBRARY][0]).parent.parent
    layout = layout_of(torch)
    if layout is None:
        raise Unavailable(f"unknown layout of the Flight Recorder in torch {torch_version(torch)}")
    sources = []
    for name in _SYMBOLS.keys() & libraries.keys():
        path = _as_seen_by(pid, libraries[name][0])
        try:
            found = _offsets(path, name, path.stat().st_ino)
        except ELFError as error:
            raise Unavailable(f"{name} cannot be parsed: {error}") from None
        if not found and name == _CPU_LIBRARY:
            raise Unavailable(f"{name} has no symbol for the Flight Recorder")
        sources += [(kind, libraries[name][1] + offset) for kind, offset in found]
    return Recorders(layout, sources)


def _as_seen_by(pid: int, path: str) -> Path:
    """The plain path where it is the same file, so that ranks share one search."""
    inside = Path(f"/proc/{pid}/root{path}")
    return Path(path) if Path(path).exists() and inside.samefile(path) else inside
