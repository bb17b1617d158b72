"""The state and error counters of InfiniBand and RoCE ports, from sysfs."""

import contextlib
import threading
import time
from collections import defaultdict
from pathlib import Path

from hangdoctor.collectors.rises import RiseWatch
from hangdoctor.model.hardware import Port

# Not those that congestion alone raises.
_COUNTERS = (
    "counters/link_downed",
    "counters/link_error_recovery",
    "counters/symbol_error",
    "counters/port_rcv_errors",
    "counters/port_rcv_remote_physical_errors",
    "counters/local_link_integrity_errors",
    "counters/excessive_buffer_overrun_errors",
    "hw_counters/local_ack_timeout_err",
    "hw_counters/req_transport_retries_exceeded",
)


def _number(path: Path) -> int | None:
    try:
        return int(path.read_text())
    except (OSError, ValueError):  # a port without the counter answers "N/A", or with an error
        return None


class PortWatch:
    def __init__(self, sysfs: Path) -> None:
        self._adapters = sysfs / "class/infiniband"
        self._counters: dict[str, RiseWatch] = defaultdict(RiseWatch)
        self._went_down_ns: dict[str, int] = {}
        """Of the ports that were seen active; 0 while they are."""
        self._lock = threading.Lock()

    @property
    def has_adapters(self) -> bool:
        return any(self._adapters.glob("*"))

    def _read_port(self, folder: Path) -> Port:
        name = f"{folder.parent.parent.name}:{folder.name}"
        port = Port(name, (folder / "state").read_text().rpartition(":")[2].strip())  # "4: ACTIVE"
        if port.is_active:
            self._went_down_ns[name] = 0
        elif name in self._went_down_ns:
            port.went_down_ns = self._went_down_ns[name] = self._went_down_ns[name] or time.time_ns()
        totals = {Path(counter).name: _number(folder / counter) for counter in _COUNTERS}
        self._counters[name].observe({counter: total for counter, total in totals.items() if total is not None})
        port.was_used, port.rises = bool(_number(folder / "counters/port_xmit_data")), self._counters[name].rises
        return port

    def read(self) -> list[Port]:
        """Asks the adapters' firmware, so it may block."""
        ports = []
        with self._lock:
            for folder in sorted(self._adapters.glob("*/ports/*")):
                with contextlib.suppress(OSError):
                    ports.append(self._read_port(folder))
        return ports
