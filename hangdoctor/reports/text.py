"""Keeps text from a job as text."""

import unicodedata


def printable(text: str) -> str:
    """Escapes whatever a terminal would obey rather than show, line breaks too."""
    if text.isprintable():
        return text
    hidden = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return "".join(ascii(letter)[1:-1] if unicodedata.category(letter) in hidden else letter for letter in text)
