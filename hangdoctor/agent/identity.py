"""What the launcher's environment says of this process and its job."""

import os
import sys
import zlib

_CLAIM_VARIABLE = "HANGDOCTOR_RANK_CLAIM"
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


def integer_variable(name: str) -> int | None:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else None


def claim_launcher_rank() -> dict[str, object]:
    """Children inherit RANK too, so only the first Python process to see a value takes it."""
    for rank_name, size_name in _RANK_VARIABLES:
        rank, size = integer_variable(rank_name), integer_variable(size_name)
        if rank is None or size is None or size < 2:
            continue
        claim = f"{rank_name}={rank}/{size}"
        claimed, _, owner = os.environ.get(_CLAIM_VARIABLE, "").partition("@")
        if claimed == claim and owner != str(os.getpid()):
            return {}
        os.environ[_CLAIM_VARIABLE] = f"{claim}@{os.getpid()}"
        return {"rank": rank, "world_size": size, "world": launcher_world()}
    return {}


def launcher_world() -> str:
    """Tells the ranks of one launch from those of another, or of an elastic restart."""
    run = os.environ.get("TORCHELASTIC_RUN_ID")
    port = os.environ.get("MASTER_PORT", "")
    return f"{run}/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{port}" if run else port


def folder_name(*parts: object) -> str:
    return f"job-{zlib.crc32(repr(parts).encode()):08x}"


def shared_folder_name() -> str | None:
    """A name on which a job's processes on one node agree without talking, if there is one."""
    variable = os.environ.get
    if variable("MASTER_PORT") and variable("RANK"):
        return folder_name(variable("TORCHELASTIC_RUN_ID"), variable("MASTER_PORT"))
    if launch := variable("PMIX_NAMESPACE") or variable("OMPI_MCA_ess_base_jobid"):
        return folder_name(launch)
    if variable("SLURM_STEP_ID") and (integer_variable("SLURM_NTASKS") or 0) > 1:
        return folder_name(variable("SLURM_JOB_ID"), variable("SLURM_STEP_ID"))
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and (parent := multiprocessing.parent_process()):
        return f"pid-{parent.pid}"
    return None


def start_ticks() -> int:
    """With the pid, this names one process for good."""
    with open("/proc/self/stat", "rb") as stat:
        return int(stat.read().rpartition(b")")[2].split()[19])
