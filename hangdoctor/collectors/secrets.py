"""Decides what of a job's environment and command line may enter a bundle."""

import re
from collections.abc import Mapping, Sequence

from hangdoctor.readers.masking import MASK, SECRET_NAME, mask_text

_ALLOWED = re.compile(
    r"(NCCL|TORCH|TORCHELASTIC|PYTORCH|GLOO|CUDA|HIP|ROCR|UCX|FI|OMP|VLLM|SGLANG|OMPI_COMM_WORLD)_\w+"
    r"|(LOCAL_|GROUP_|ROLE_|PMI_)?(RANK|WORLD_SIZE)|PMI_SIZE|MASTER_(ADDR|PORT)"
    r"|SLURM_(JOB_ID|STEP_ID|PROCID|LOCALID|NODEID|NTASKS|NNODES)|HANGDOCTOR(_STALL_AFTER|_ON_HANG|_JOIN|_JOB_ID)?"
)


def mask_command(arguments: Sequence[str]) -> list[str]:
    masked, after_secret_flag = [], False
    for argument in arguments:
        name, equals, _ = argument.partition("=")
        names_secret = bool(SECRET_NAME.search(name)) and not re.search(r"\s", name)
        if after_secret_flag and not argument.startswith("--"):
            masked.append(MASK)  # and goes on, since some flags take several keys
            continue
        masked.append(f"{mask_text(name)}={MASK}" if equals and names_secret else mask_text(argument))
        after_secret_flag = names_secret and not equals and argument.startswith("-")
    return masked


def allowed_environment(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        mask_text(name): MASK if SECRET_NAME.search(name) else mask_text(value)
        for name, value in sorted(environment.items())
        if _ALLOWED.fullmatch(name)
    }
