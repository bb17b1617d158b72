"""Masks secrets in text and source code that is kept."""

import re
from collections.abc import Sequence

MASK = "***"

# `token` only at the end of a name: max_tokens and tokenizer are no secrets.
_SECRET_WORDS = (
    r"(?:secret|passw(?:or)?d|passphrase|credential|authorization|cookie|signature)[\w.-]{0,40}"
    r"|token|(?:api|access|private|auth|account|license)[_.-]?keys?(?:[_.-]id)?"
    r"|(?<![a-z])(?:key|auth|pass|pwd|sig)"
)
SECRET_NAME = re.compile(rf"(?i)(?:{_SECRET_WORDS})$")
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
