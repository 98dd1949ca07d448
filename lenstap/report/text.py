"""Users' text and tables, made inert and readable in a terminal, a page or a file name."""

import math
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # --help loads this module.
    import pandas as pd

# Joiners are part of ordinary spelling in Persian, in Indic scripts and in emoji.
_JOINERS = "\u200c\u200d"
_INVISIBLE = ("Cc", "Cf", "Cs", "Zl", "Zp")
_STRAY_BYTE = re.compile(rb"\\x([89a-f][0-9a-f])")
_WINDOWS_DEVICE = re.compile(r"con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)


def printable(text: object, *, keep: str = "") -> str:
    """Spell out control characters, so that none moves a cursor or reverses a line."""
    return "".join(
        spelled_out(char)
        if unicodedata.category(char) in _INVISIBLE and char not in _JOINERS + keep
        else char
        for char in str(text)
    )


def running_text(tokens: Iterable[str]) -> list[str]:
    r"""Printable tokens. A character spelled in bytes, as \xc3 and \xa9, goes to its last token."""
    pieces = [
        _STRAY_BYTE.sub(lambda byte: bytes.fromhex(byte[1].decode()), token.encode())
        for token in tokens
    ]
    owners = [at for at, piece in enumerate(pieces) for _ in piece]
    texts, end = [""] * len(pieces), -1
    for char in b"".join(pieces).decode(errors="surrogateescape"):
        end += len(own := char.encode(errors="surrogateescape"))
        texts[owners[end]] += own.decode(errors="backslashreplace")
    return [printable(text) or "·" for text in texts]


def spelled_out(char: str) -> str:
    return char.encode("unicode_escape").decode()


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def in_words(parts: list[str]) -> str:
    """Such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def file_stem(text: str) -> str:
    """A name that stays in its folder, and is legal on Linux, macOS and Windows."""
    stem = re.sub(r"[^\w-]+", "_", text).strip("_-")[:50] or "unnamed"
    return f"{stem}_" if _WINDOWS_DEVICE.fullmatch(stem) else stem


@dataclass(frozen=True)
class Column:
    name: str
    cells: list[str]
    #: Numbers align to the right.
    numeric: bool


def columns_of(frame: "pd.DataFrame", *, rows: int, width: int) -> list[Column]:
    """The first `rows` rows, with no cell over `width` characters."""
    if any(name is not None for name in frame.index.names):
        frame = frame.reset_index()
    return [
        Column(
            shortened(printable(name), width),
            [shortened(printable(cell), width) for cell in _cells(column)],
            column.dtype.kind in "iuf",
        )
        for name, column in frame.head(rows).items()
    ]


def _cells(column: "pd.Series") -> list[str]:
    """One column shares its number of decimals, so that the points line up."""
    values = [None if gap else v for v, gap in zip(column.tolist(), column.isna(), strict=True)]
    sizes = [abs(v) for v in values if isinstance(v, float) and math.isfinite(v)]
    largest, whole = max(sizes, default=0), all(size.is_integer() for size in sizes)
    if whole and largest > 1:  # Counts with a gap among them are held as floats.
        decimals = 0
    elif largest >= 10:
        decimals = 1
    else:
        decimals = min(max(2 - math.floor(math.log10(largest or 1)), 3), 5)
    return [_cell(value, decimals) for value in values]


def _cell(value: object, decimals: int) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        # A small p must not read as zero.
        return f"{value:.0e}" if value and not round(value, decimals) else f"{value:z.{decimals}f}"
    return str(value)


def is_flat(values: "pd.Series") -> bool:
    """Whether several known values are the same but for rounding, so that none is the largest."""
    known = values.dropna().astype(float)
    return len(known) > 1 and bool(known.max() - known.min() <= 1e-9 * known.abs().max())


def chance_note(low: float, high: float) -> str:
    """The end of a sentence about an effect with this 95% interval."""
    return ", which could be chance (its 95% interval includes 0)" if low <= 0 <= high else ""


def component_name(name: str) -> str:
    """A sender or a receiver in words: "a9.h6<q>" is "query head 6 of block 9"."""
    if head := re.fullmatch(r"a(\d+)\.h(\d+)(?:<(.)>)?", name):
        # Not "the key of head 1": under grouped queries, key head 1 serves other heads.
        inlet = {"q": "query ", "k": "key ", "v": "value "}.get(head[3], "")
        return f"{inlet}head {head[2]} of block {head[1]}"
    if re.fullmatch(r"a\d+", name):
        return f"block {name[1:]}'s attention"
    return {"input": "the embedding", "logits": "the logits"}.get(name, f"block {name[1:]}'s MLP")
