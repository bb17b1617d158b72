"""Starts real jobs, and reads what hangdoctor makes of them."""

import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import msgspec
import psutil
import pytest

from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.bundle.reader import read_bundle
from hangdoctor.collectors.flight_recorder.recorder_layout import is_known_build
from hangdoctor.collectors.journals.journal_folder import read_folder
from hangdoctor.journal import layout
from hangdoctor.journal.file import JournalFile
from hangdoctor.model.diagnosis import Diagnosis
from support.limits import LIMIT_S as LIMIT_S
from support.ports import free_port as free_port
from support.processes import descendants, signal_each
from support.scripts import marked_line, script_of

HANGDOCTOR = [sys.executable, "-m", "hangdoctor"]
TORCH = Path(importlib.util.find_spec("torch").origin).parent
_PLAIN_LAUNCHER = [sys.executable, str(Path(__file__).with_name("plain_launcher.py"))]
LAUNCHERS = {
    "plain": lambda ranks: [*_PLAIN_LAUNCHER, str(ranks)],
    "forking": lambda ranks: [*_PLAIN_LAUNCHER, "--fork", str(ranks)],
    "torchrun": lambda ranks: [
        *(sys.executable, "-m", "torch.distributed.run"),
        *("--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"),
    ],
    "mpiexec": lambda ranks: [
        str(Path(sys.executable).with_name("mpiexec")),
        "-launcher",
        "fork",
        "-hosts",
        "127.0.0.1",
        "-n",
        str(ranks),
        sys.executable,
    ],
    None: lambda ranks: [sys.executable],
}


def cli(*arguments, **options):
    command = [*HANGDOCTOR, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=LIMIT_S, **options)


def without_ptrace():
    return [sys.executable, str(Path(__file__).with_name("forbid_ptrace.py"))]


def wait_for(condition, explain=str):
    deadline = time.monotonic() + LIMIT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain\n{explain()}"
        time.sleep(0.05)
    return result


def _has_children():
    """One system call, where psutil reads every process of the machine."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def end_descendants():
    """The test process is a subreaper, so a job's orphans are still its descendants."""
    while _has_children() and (children := psutil.Process().children(recursive=True)):
        signal_each(children, signal.SIGKILL)
        psutil.wait_procs(children, timeout=2)


def coordinators():
    def has_its_command(process):
        command = process.cmdline()
        return command[1:2] == ["-c"] and "coordinate()" in " ".join(command) and process.name() != "sh"

    found = descendants(has_its_command)
    # Until its exec, a coordinator's child has the same command.
    return descendants(lambda process: process in found and process.parent() not in found)


def attach(folder, *arguments, prefix=(), env=None):
    """Returns the diagnosis that `attach --json` printed, and the snapshot in its bundle."""
    out = tempfile.mkdtemp(dir=folder)
    command = [*prefix, *HANGDOCTOR, "attach", *map(str, arguments), "--json", "--out", out]
    done = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT_S, env={**os.environ, **(env or {})})
    assert done.returncode in (0, 3), done.stderr
    diagnosis, (bundle,) = msgspec.json.decode(done.stdout, type=Diagnosis), Path(out).iterdir()
    snapshot = read_bundle(bundle)
    assert (done.returncode == 3) == diagnosis.is_fault and diagnose(snapshot) == diagnosis
    return diagnosis, snapshot


def sole_finding(diagnosis, kind, culprits):
    assert [(finding.kind, finding.culprits) for finding in diagnosis.findings] == [(kind, culprits)], diagnosis
    return diagnosis.findings[0]


def needs(*command):
    """Skips the test unless this command works here."""
    if not shutil.which(command[0]) or subprocess.run(command, capture_output=True).returncode:
        pytest.skip(f"needs `{' '.join(command)}` to work")


def words(finding):
    return " ".join([finding.headline, *finding.evidence, *finding.advice])


def lines(finding):
    return {location.line for location in finding.locations}


class Job:
    def __init__(
        self,
        folder,
        function,
        ranks=3,
        *,
        launcher="any",
        run=("--stall-after=2",),
        init=True,
        park=False,
        env=None,
        prefix=(),
        flags=(),
        **arguments,
    ):
        """`run` has the flags of `hangdoctor run`; with None the job starts without it."""
        self.folder, self.ranks = folder, ranks
        if launcher == "any":
            launcher = "forking" if init and run is not None else "plain"
        self.script = script_of(function, arguments, init and launcher is not None, park)
        (folder / "job.py").write_text(self.script)
        watch = [] if run is None else [*HANGDOCTOR, "run", *run, "--"]
        with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
            self.process = subprocess.Popen(
                [*prefix, *watch, *LAUNCHERS[launcher](ranks), "job.py", *flags],
                cwd=folder,
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text(errors="replace")

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text(errors="replace")

    @property
    def bundles(self):
        return sorted(self.folder.glob("hangdoctor-out/*.zip"), key=os.path.getmtime)

    @property
    def journals(self):
        base = Path(os.environ["HANGDOCTOR_TMPDIR"])
        (folder,) = self.wait_for(lambda: {path.parent for path in base.glob("*/*/*.journal")})
        return folder

    def line(self, mark="culprit"):
        return marked_line(self.script, mark)

    def wait_for(self, condition):
        def is_met():
            has_ended = self.process.poll() is not None and not psutil.Process().children()
            result = condition()
            assert result or not has_ended, f"the job ended with {self.process.returncode}\n{self.stderr}"
            return result

        return wait_for(is_met, lambda: self.stderr)

    def wait(self):
        return self.process.wait(LIMIT_S)

    def snapshot(self):
        return read_bundle(self.wait_for(lambda: self.bundles)[0])

    def diagnosis(self):
        """That of the first bundle, which a fresh analysis must repeat."""
        kept = shutil.copy(self.wait_for(lambda: self.bundles)[0], self.folder / "first.zip")  # it may be rewritten
        fresh = diagnose(read_bundle(kept))
        with zipfile.ZipFile(kept) as bundle:
            assert json.loads(bundle.read("diagnosis.json")) == msgspec.to_builtins(fresh)
        return fresh

    def finding(self, kind, culprits):
        return sole_finding(self.diagnosis(), kind, culprits)

    def settle(self):
        """Waits until every rank has called ready(), and a moment more for it to get where it blocks."""
        self.wait_for(lambda: self.stdout.count("ready") >= self.ranks)
        time.sleep(0.5)
        return self

    @property
    def pids(self):
        """By rank, as ready() printed them."""
        return [int(pid) for _, pid in sorted(re.findall(r"ready (\d+) (\d+)", self.settle().stdout))]

    def attach(self, *flags, **options):
        """Again if the wait is younger than the watching: on a loaded host, a rank is slow to get where it blocks."""
        diagnosis, snapshot = attach(self.folder, self.settle().process.pid, *flags, **options)
        is_too_early = any(f["code"] == "within_threshold" and f["threshold_s"] < 10 for f in diagnosis.facts)
        return attach(self.folder, self.process.pid, *flags, **options) if is_too_early else (diagnosis, snapshot)

    def assert_healthy(self):
        assert self.wait() == 0, self.stderr
        assert not self.bundles and "hangdoctor:" not in self.stderr, self.stderr

    def results(self):
        """What a parked job's function returned on each rank."""
        paths = [self.folder / f"result-{rank}" for rank in range(self.ranks)]
        self.wait_for(lambda: all(path.exists() for path in paths))
        return [json.loads(path.read_text()) for path in paths]

    def histories(self):
        """Each rank's journal, once the job is parked and its Flight Recorder has been copied."""
        self.results()
        for path in self.journals.glob("*.journal"):
            with contextlib.closing(JournalFile(path)) as file:
                if file.header().group_limit and is_known_build(TORCH):
                    self.wait_for(lambda: file.header().recorder_state == layout.RECORDER_LIVE)
                    for _ in range(3):  # one beat may be under way, and the next may leave the copy out
                        last_ns = file.header().heartbeat_ns
                        self.wait_for(lambda last_ns=last_ns: file.header().heartbeat_ns != last_ns)
        (snapshot,) = read_folder(self.journals)
        return sorted(snapshot.ranks, key=lambda process: process.rank)
