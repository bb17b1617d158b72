"""Follows this host's GPUs and ports, and puts what is known of them into a snapshot."""

import contextlib
import functools
import platform
import threading
import time
from functools import partial
from pathlib import Path

from hangdoctor.collectors import pci
from hangdoctor.collectors.deadline import Unavailable, gather
from hangdoctor.collectors.gpu_users import gpus_of
from hangdoctor.collectors.infiniband import PortWatch
from hangdoctor.collectors.kernel_log import KernelLog, read_kernel_log
from hangdoctor.collectors.nvml import client
from hangdoctor.collectors.nvml.report import Report
from hangdoctor.model.hardware import Gpu, Hardware
from hangdoctor.model.snapshot import Gap, Snapshot

_GPU_STATE = "GPU state"
_FILES_S = 2.0
_PORTS_EVERY_S = 30.0


def note_missing_driver(snapshot: Snapshot) -> None:
    """Only a job that uses a device misses it."""
    is_told = any(host.gpus for host in snapshot.hardware) or any(gap.what == _GPU_STATE for gap in snapshot.gaps)
    if not is_told and any(group.on_device for process in snapshot.processes for group in process.groups):
        snapshot.gaps.append(Gap(_GPU_STATE, client.NO_DRIVER))


def _add_logged(hardware: Hardware, log: KernelLog, used: set[str]) -> None:
    by_bus = {gpu.bus: gpu for gpu in hardware.gpus}
    is_complete = bool(by_bus) and "" not in by_bus
    for bus, logged in log.xids.items():
        uuid = log.uuids.get(bus, "")
        # The log also covers the GPUs of other containers, and those that NVML can no longer name.
        if bus not in by_bus and (uuid in used or not is_complete):
            by_bus[bus] = Gpu(uuid, bus=bus)
            hardware.gpus.append(by_bus[bus])
        if gpu := by_bus.get(bus):
            heard = {xid.code: xid for xid in gpu.xids}
            for code, xid in logged.items():  # the log's clock drifts, so an event's time is kept
                xid.at_ns = max(xid.at_ns, heard.get(code, xid).at_ns)
            gpu.xids = sorted((heard | logged).values(), key=lambda xid: xid.at_ns)
    hardware.switch_xids = list(log.switch_xids.values())


class HardwareWatch:
    def __init__(self, sysfs: Path = Path("/sys"), kernel_log: Path = Path("/dev/kmsg")) -> None:
        self._sysfs, self._kernel_log = sysfs, kernel_log
        self._ports = PortWatch(sysfs)
        self._has_library, self._has_ports = client.is_installed(), self._ports.has_adapters
        self._nvml: client.Nvml | None = None
        self._start_error = ""
        self._start_nvml()
        if self._has_ports:
            threading.Thread(target=self._follow_ports, daemon=True).start()

    def _start_nvml(self) -> None:
        if self._has_library and (self._nvml is None or self._nvml.has_ended):
            try:
                self._nvml = client.Nvml()
            except OSError as error:
                self._nvml, self._start_error = None, f"its reader did not start ({error})"

    def _follow_ports(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                self._ports.read()
            time.sleep(_PORTS_EVERY_S)

    def prepare(self) -> None:
        """A call that blocks is then timed while other evidence is collected."""
        self._start_nvml()
        if self._nvml:
            self._nvml.ask()

    def _add_users(self, snapshot: Snapshot, report: Report) -> None:
        unknown = [process for process in snapshot.processes if not process.gpus and not process.ending]
        found = gather({process.pid: partial(gpus_of, process.pid, report) for process in unknown}, _FILES_S)
        for process in unknown:
            process.gpus = gpus if isinstance(gpus := found[process.pid], list) else []

    def _add_gpus(self, snapshot: Snapshot, hardware: Hardware) -> None:
        report = self._nvml.read() if self._nvml else Report(problem=self._start_error)
        if not report.has_driver:
            self._has_library = False
            return
        if report.problem:
            snapshot.gaps.append(Gap(_GPU_STATE, report.problem))
        hardware.driver, hardware.gpus = report.driver, report.gpus
        self._add_users(snapshot, report)
        log = gather({0: partial(read_kernel_log, self._kernel_log)}, _FILES_S)[0]
        if isinstance(log, Unavailable):
            snapshot.gaps.append(Gap("Xids in the kernel log", str(log)))
        else:
            _add_logged(hardware, log, {uuid for process in snapshot.processes for uuid in process.gpus})
        buses = [gpu.bus for gpu in hardware.gpus if gpu.bus]
        read = gather({0: lambda: (pci.acs_bridges(self._sysfs, buses), pci.iommu_translates(self._sysfs, buses))}, 1)
        if not isinstance(read[0], Unavailable):
            hardware.acs_bridges, hardware.iommu_translates = read[0]

    def add_to(self, snapshot: Snapshot) -> None:
        hardware = Hardware(platform.node())
        if self._has_library:
            self._add_gpus(snapshot, hardware)
        if self._has_ports:
            ports = gather({0: self._ports.read}, _FILES_S)[0]
            if isinstance(ports, Unavailable):
                snapshot.gaps.append(Gap("InfiniBand ports", str(ports)))
            else:
                hardware.ports = ports
        hardware.observed_ns = time.time_ns()
        snapshot.hardware = [hardware] if hardware.gpus or hardware.ports else []
        note_missing_driver(snapshot)


@functools.cache
def this_host() -> HardwareWatch:
    """Watching begins with the first call, and lasts as long as this process."""
    return HardwareWatch()
