"""Keeping users' text inert in a terminal, a page and a file name."""

import re
import unicodedata

# Joiners are part of ordinary spelling in Persian, in Indic scripts and in emoji.
_JOINERS = "\u200c\u200d"
_INVISIBLE = ("Cc", "Cf", "Cs", "Zl", "Zp")
_WINDOWS_DEVICE = re.compile(r"con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)


def printable(text: object, *, keep: str = "") -> str:
    """Spell out control characters, so that none moves a cursor or reverses a line."""
    return "".join(
        spelled_out(char)
        if unicodedata.category(char) in _INVISIBLE and char not in _JOINERS + keep
        else char
        for char in str(text)
    )


def spelled_out(char: str) -> str:
    return char.encode("unicode_escape").decode()


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def file_stem(text: str) -> str:
    """A name that stays in its folder, and is legal on Linux, macOS and Windows."""
    stem = re.sub(r"[^\w-]+", "_", text).strip("_-")[:50] or "unnamed"
    return f"{stem}_" if _WINDOWS_DEVICE.fullmatch(stem) else stem
