"""Finds torch's Flight Recorders in a process."""

import re
from pathlib import Path
from typing import NamedTuple

from hangdoctor.collectors.deadline import Unavailable
from hangdoctor.collectors.recorder_layout import RecorderLayout, layout_of, torch_version
from hangdoctor.collectors.symbols import Mapping, as_seen_by, find_symbols, mapped_files
from hangdoctor.journal.layout import SOURCE_POINTER, SOURCE_REGISTRY

CPU_LIBRARY = "libtorch_cpu.so"
_SYMBOLS = {
    CPU_LIBRARY: {
        "_ZZN4c10d14FlightRecorderIN3c105EventEE3getEvE8instance": SOURCE_POINTER,
        "_ZZN4c10d17getFlightRecorderERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEE8registry": (
            SOURCE_REGISTRY
        ),
    },
    "libtorch_cuda.so": {"_ZZN4c10d14FlightRecorderIN3c104cuda9CUDAEventEE3getEvE8instance": SOURCE_POINTER},
}


class Recorders(NamedTuple):
    layout: RecorderLayout
    sources: list[tuple[int, int]]
    """The kind and address of each variable that leads to a recorder."""


class TorchNotLoaded(Unavailable):
    pass


def loaded_torch_libraries(pid: int) -> dict[str, Mapping]:
    return mapped_files(pid, "libtorch_")


def torch_folder(pid: int, libraries: dict[str, Mapping]) -> Path:
    if CPU_LIBRARY not in libraries:
        raise TorchNotLoaded("the process has not loaded torch, or torch was replaced on disk since")
    return as_seen_by(pid, libraries[CPU_LIBRARY].path).parent.parent


def recorders_of(pid: int, torch: Path, libraries: dict[str, Mapping]) -> Recorders:
    layout = layout_of(torch)
    if layout is None:
        version = torch_version(torch)
        is_old = re.match(r"1\.|2\.(\d|10)\.", version)
        raise Unavailable(f"unknown layout in torch {version}" + (", where it is off by default" if is_old else ""))
    sources = []
    for name in _SYMBOLS.keys() & libraries.keys():
        found = find_symbols(pid, libraries[name], ".symtab", tuple(_SYMBOLS[name]))
        if not found and name == CPU_LIBRARY:
            raise Unavailable(f"{name} has no symbol for the Flight Recorder")
        sources += [(_SYMBOLS[name][symbol], place.address) for symbol, place in found.items()]
    return Recorders(layout, sources)


def find_recorders(pid: int) -> Recorders:
    libraries = loaded_torch_libraries(pid)
    return recorders_of(pid, torch_folder(pid, libraries), libraries)
