"""Starts the NVML process and asks it for readings. Nothing here loads the library or waits without a deadline."""

import contextlib
import os
import subprocess
import sys
import sysconfig
import threading
from pathlib import Path

import msgspec

from hangdoctor.collectors.deadline import wait_until
from hangdoctor.collectors.nvml.report import Report
from hangdoctor.model.hardware import Gpu

NO_DRIVER = "no NVIDIA driver was found"

_LIBRARY = "libnvidia-ml.so.1"
_ANSWER_S = 6.0
# With the job's other variables, the process would be taken for a rank.
_INHERITED = ("LD_", "PYTHON", "NVML", "__NVML", "NVIDIA", "HOME", "PATH")


def is_installed() -> bool:
    """Looks where the dynamic loader would."""
    folders = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), "/usr/lib", "/usr/lib64"]
    folders.append(f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}")
    with contextlib.suppress(OSError):
        if _LIBRARY.encode() in Path("/etc/ld.so.cache").read_bytes():
            return True
    return os.path.exists("/dev/nvidiactl") or any(os.path.exists(f"{folder}/{_LIBRARY}") for folder in folders)


class Nvml:
    """The process ends with the thread that made this, however that ends."""

    def __init__(self) -> None:
        search_path = [path for path in sys.path if path]
        program = f"import sys; sys.path = {search_path!r}; from hangdoctor.collectors.nvml.process import main; main()"
        self._process = subprocess.Popen(
            [sys.executable, "-c", program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # stuck in the driver, it must not hold the job's output open
            env={name: value for name, value in os.environ.items() if name.startswith(_INHERITED)},
            start_new_session=True,
        )
        self._latest, self._asked, self._is_prepared = Report(), 0, False
        self._reader = threading.Thread(target=self._take_reports, daemon=True)
        self._reader.start()

    def _take_reports(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                with contextlib.suppress(msgspec.DecodeError):
                    self._latest = msgspec.json.decode(line, type=Report)
        self._process.wait()

    @property
    def has_ended(self) -> bool:
        return not self._reader.is_alive()

    def ask(self) -> None:
        """Starts a reading."""
        assert self._process.stdin
        self._asked, self._is_prepared = self._asked + 1, True
        with contextlib.suppress(OSError, ValueError):
            os.write(self._process.stdin.fileno(), b"%d\n" % self._asked)

    def read(self) -> Report:
        """If time runs out, the answer to an ask() just before will do."""
        oldest = self._asked if self._is_prepared else self._asked + 1
        self.ask()
        self._is_prepared = False
        wait_until(lambda: self._latest.answers == self._asked or self.has_ended, _ANSWER_S)
        latest = self._latest
        if latest.is_last or latest.answers >= (self._asked if self.has_ended else oldest):
            return latest
        status = self._process.returncode
        problem = f"its reader ended with status {status}" if self.has_ended else f"no result within {_ANSWER_S:g} s"
        # An earlier reading's load is out of date, but what it dated still holds.
        gpus = [Gpu(g.uuid, g.index, g.model, g.bus, rises=g.rises, xids=g.xids) for g in latest.gpus]
        return Report(problem=problem, driver=latest.driver, gpus=gpus, by_minor=latest.by_minor)

    def close(self) -> None:
        assert self._process.stdin
        self._process.kill()
        self._process.stdin.close()
