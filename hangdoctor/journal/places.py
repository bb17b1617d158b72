"""Where a job's journals live, and what the files beside them are called."""

import os
import stat

FOLDER_VARIABLE = "HANGDOCTOR_JOURNALS"
ROOT_VARIABLE = "HANGDOCTOR_TMPDIR"
ERROR_LOG_VARIABLE = "HANGDOCTOR_ERROR_LOG"

JOURNAL = ".journal"
STACKS = ".stacks"  # faulthandler's output, on request
ANSWER = ".answer"  # thread names, on request
TASKS = ".tasks"  # asyncio's tasks, on request
DIAGNOSIS = ".diagnosis"  # for on_diagnosis
DELIVERING = ".delivering"  # the same, until on_diagnosis has returned
ALARM = ".alarm"  # faulthandler's output, on its signal
RECORDER_DUMP = ".recorder"  # torch's own dump, where its memory cannot be read
OBSERVED = ".observed"  # what the coordinator saw of the process from outside
COORDINATOR_LOCK = "coordinator.lock"

# Docker's default /dev/shm is 64 MB, and NCCL and data loaders need all of it.
_ROOMY_SHM_BYTES = 256 << 20


def base() -> str:
    if chosen := os.environ.get(ROOT_VARIABLE):
        return os.path.abspath(chosen)
    try:
        shm = os.statvfs("/dev/shm")
    except OSError:
        return "/tmp"
    roomy = shm.f_blocks * shm.f_frsize >= _ROOMY_SHM_BYTES
    return "/dev/shm" if roomy and os.access("/dev/shm", os.W_OK) else "/tmp"


def make_private_folder(path: str) -> str:
    """Creates the folder if need be, and refuses one that another user could write to or swap."""
    try:
        os.mkdir(path, 0o700)
    except FileExistsError:
        found = os.lstat(path)
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
            raise PermissionError(
                f"{path} is not a private folder of this user; remove it, or set {ROOT_VARIABLE}"
            ) from None
    return path


def make_job_folder(name: str) -> str:
    root = make_private_folder(os.path.join(base(), f"hangdoctor-{os.geteuid()}"))
    return make_private_folder(os.path.join(root, name))


def beside(journal_path: str, suffix: str) -> str:
    return journal_path.removesuffix(JOURNAL) + suffix


def create_private(path: str) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)


def replace_private(path: str, content: bytes) -> None:
    """A reader sees the old content or the new, never a part."""
    with open(create_private(path + ".new"), "wb") as file:
        file.write(content)
    os.replace(path + ".new", path)


def log_internal_error(error: BaseException) -> None:
    """The test suite names a file here, and fails if an error that was swallowed turns up in it."""
    if log := os.environ.get(ERROR_LOG_VARIABLE):
        import traceback

        with open(log, "a") as file:
            traceback.print_exception(error, file=file)
