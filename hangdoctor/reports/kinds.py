"""What each kind of finding means. The text is kinds.md, of which docs/kinds.md is a copy."""

import functools
from importlib import resources


@functools.cache
def explanations() -> dict[str, str]:
    """By kind, as Markdown that starts with its heading."""
    text = resources.files("hangdoctor.reports").joinpath("kinds.md").read_text(encoding="utf-8")
    return {section.partition("\n")[0]: f"## {section.strip()}\n" for section in text.split("\n## ")[1:]}
