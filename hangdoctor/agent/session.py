"""This process's journal: small for a helper, and grown when the process turns out to take part."""

import contextlib
import json
import os
import sys
import time

from hangdoctor.agent import _core, guard, identity
from hangdoctor.journal import coordinator_process, layout, ownership, places

encode = json.JSONEncoder(separators=(",", ":")).encode


class Session:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.grown = False
        self.tried_to_grow = False
        self.name = f"{os.getpid()}-{time.time_ns()}{places.JOURNAL}"
        self.facts: dict[str, object] = {}
        # The coordinator must never see a journal that is not set up yet.
        unfinished = self.path + ".new"
        fd = places.create_private(unfinished)
        try:
            ownership.claim(fd)
            _core.open(fd)
            self.describe(
                parent_pid=os.getppid(),
                start_ticks=identity.start_ticks(),
                started_ns=time.time_ns(),
                host=os.uname().nodename,
                python=sys.version.split()[0],
            )
            os.rename(unfinished, self.path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(unfinished)
            raise
        finally:
            os.close(fd)

    @property
    def path(self) -> str:
        return os.path.join(self.folder, self.name)

    def describe(self, **facts: object) -> None:
        described = {**self.facts, **facts, "problems": guard.problems[:4]}
        if _core.post(layout.BOARD_IDENTITY, encode(described)):
            self.facts = described
        else:
            guard.warn(f"these do not fit in the journal and are ignored: {', '.join(facts)}")

    def grow(self) -> bool:
        """Returns True the one time that it succeeds."""
        if self.tried_to_grow:
            return False
        self.tried_to_grow = True
        fd = os.open(self.path, os.O_RDWR | os.O_NOFOLLOW)
        try:
            ownership.claim(fd)  # the new mapping replaces the one that held the lock
            _core.grow(fd)
        except OSError as error:
            guard.warn(f"no room for a journal in {self.folder} ({error.strerror}); set {places.ROOT_VARIABLE}")
            self.describe()
            return False
        finally:
            os.close(fd)
        self.grown = True
        return True

    def is_alone(self) -> bool:
        """True if nothing but its own pid tied this process to its folder."""
        if os.path.basename(self.folder) != f"pid-{os.getpid()}":
            return False
        multiprocessing = sys.modules.get("multiprocessing.process")
        others = [name for name in os.listdir(self.folder) if name.endswith(places.JOURNAL)]
        return others == [self.name] and not getattr(multiprocessing, "_children", None)

    def move_to(self, folder: str) -> None:
        for suffix in (places.ALARM, places.JOURNAL):
            name = places.beside(self.name, suffix)
            with contextlib.suppress(FileNotFoundError):
                os.rename(os.path.join(self.folder, name), os.path.join(folder, name))
        self.folder = os.environ[places.FOLDER_VARIABLE] = folder

    def was_left_unwatched(self) -> bool:
        """False under `run`, which says so itself."""
        if not self.grown or os.path.basename(self.folder).startswith("run-"):
            return False
        lock = os.path.join(self.folder, places.COORDINATOR_LOCK)
        return not os.path.exists(self.path) or ownership.is_abandoned(lock)

    def ensure_coordinator(self) -> None:
        lock = coordinator_process.take_lock(self.folder)
        if lock is None:
            return
        import subprocess

        try:
            # Through a shell that leaves at once, so that the job's wait() meets no child of ours.
            subprocess.run(
                ["/bin/sh", "-c", '"$@" &', "sh", *coordinator_process.command(self.folder, lock)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=coordinator_process.environment(),
                pass_fds=[lock],
                start_new_session=True,
                check=False,
            )
        finally:
            os.close(lock)


current: Session | None = None
