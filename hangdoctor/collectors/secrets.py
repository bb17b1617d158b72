"""Decides what of a job's environment, command line and output may enter a bundle."""

import re
from collections.abc import Mapping, Sequence

MASK = "***"

_ALLOWED = re.compile(
    r"(NCCL|TORCH|TORCHELASTIC|PYTORCH|GLOO|CUDA|HIP|ROCR|UCX|FI|OMP|VLLM|SGLANG|OMPI_COMM_WORLD)_\w+"
    r"|(LOCAL_|GROUP_|ROLE_|PMI_)?(RANK|WORLD_SIZE)|PMI_SIZE|MASTER_(ADDR|PORT)"
    r"|SLURM_(JOB_ID|STEP_ID|PROCID|LOCALID|NODEID|NTASKS|NNODES)|HANGDOCTOR(_STALL_AFTER|_ON_HANG)?"
)
# `token` only at the end of a name: max_tokens and tokenizer are no secrets.
_SECRET_WORDS = (
    r"(?:secret|passw(?:or)?d|passphrase|credential|authorization|cookie|signature)[\w.-]{0,40}"
    r"|token|(?:api|access|private|auth|account|license)[_.-]?keys?(?:[_.-]id)?"
    r"|(?<![a-z])(?:key|auth|pass|pwd|sig)"
)
_SECRET_NAME = re.compile(rf"(?i)(?:{_SECRET_WORDS})$")
_QUOTED = r"\"[^\"\n]*\"|'[^'\n]*'"
_ANNOTATION = r"(?::[ \t]*(?:str|bytes|Optional\[str\]|str \| None)(?=[ \t]*=))?"
_ASSIGNED = rf"""(?i)((?:{_SECRET_WORDS})["']?\]?{_ANNOTATION}[ \t]*[=:](?!=)[ \t]*)"""
_IN_CODE = (
    re.compile(r"(?i)(\b(?:bearer|basic)\s+)[\w.~+/=-]{8,}"),
    re.compile(r"(://)(?:[^/\s@]{1,500}|[^/\s@:]{0,100}:(?!\d+/)[^\s@]{1,500})(?=@)"),
    re.compile(rf"""(?i)((?:{_SECRET_WORDS})["'][ \t]*,[ \t]*)(?:{_QUOTED})"""),
    re.compile(r"()\b(?:hf_|sk-|gh[opsu]_|github_pat_|glpat-|xox[abp]-|nvapi-|AKIA|ASIA|eyJ)[\w.-]{16,}"),
    re.compile(rf"{_ASSIGNED}(?:{_QUOTED})"),
)
_IN_TEXT = (
    *_IN_CODE,
    re.compile(rf"{_ASSIGNED}[^\s,;&)}}]+"),
    re.compile(rf"(?i)((?<!\S)--?[\w.-]{{0,40}}?(?:{_SECRET_WORDS})[ \t]+)(?:{_QUOTED}|[^\s-]\S*)"),
)


def _mask(text: str, patterns: Sequence[re.Pattern[str]]) -> str:
    for pattern in patterns:
        text = pattern.sub(rf"\g<1>{MASK}", text)
    return text.encode(errors="replace").decode()


def mask_text(text: str) -> str:
    return _mask(text, _IN_TEXT)


def mask_code(line: str) -> str:
    """In source code only a literal is a secret: `token = queue.get()` stays."""
    return _mask(line, _IN_CODE)


def mask_command(arguments: Sequence[str]) -> list[str]:
    masked, after_secret_flag = [], False
    for argument in arguments:
        name, equals, _ = argument.partition("=")
        names_secret = bool(_SECRET_NAME.search(name)) and not re.search(r"\s", name)
        if after_secret_flag and not argument.startswith("--"):
            masked.append(MASK)  # and goes on, since some flags take several keys
            continue
        masked.append(f"{mask_text(name)}={MASK}" if equals and names_secret else mask_text(argument))
        after_secret_flag = names_secret and not equals and argument.startswith("-")
    return masked


def allowed_environment(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        mask_text(name): MASK if _SECRET_NAME.search(name) else mask_text(value)
        for name, value in sorted(environment.items())
        if _ALLOWED.fullmatch(name)
    }
