"""Opening a text file in whatever encoding it was saved."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

from lenstap.core.errors import InputError, first_line

#: The most that is read into memory at once. Streamed corpora may be any size.
MAX_BYTES = 256 * 2**20
MAX_LINE_CHARACTERS = 16 * 2**20

_CHUNK = 2**20
# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet or a zip archive; save the table as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file; save the table as CSV",
    b"%PDF-": "a PDF",
}


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def require_file(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder, where a file was expected")
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device; save its contents to a file first")


def require_within_limit(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_BYTES // 2**20} MiB for a table; split it, or "
            "save a corpus as text, JSON Lines or Parquet, which are streamed"
        )


def read_text(path: Path) -> str:
    """The whole file, with every kind of line end as \\n."""
    require_file(path)
    require_within_limit(path, path.stat().st_size)
    lines, size = [], 0
    for line in read_lines(path, detect_encoding(path)):
        size += len(line)
        require_within_limit(path, size)  # A compressed file is larger than it looks.
        lines.append(line)
    text = "".join(lines).removesuffix("\x1a")  # DOS tools end a file with Ctrl-Z.
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text


def read_lines(path: Path, encoding: str, *, longest: int | None = None) -> Iterator[str]:
    """Lines with their ends. Byte-order marks go, also those left by joining files."""
    longest = longest or MAX_BYTES
    with _opened(path) as binary, io.TextIOWrapper(binary, encoding) as file:
        try:
            for number, line in enumerate(iter(partial(file.readline, longest + 1), ""), 1):
                if len(line) > longest:
                    raise InputError(
                        f"{path}, row {number}: the line is over the limit of {longest:,} "
                        "characters; put each text on a line of its own"
                    )
                if "\0" in line:
                    raise InputError(f"{path}, row {number}: holds NUL bytes, so it is not text")
                yield line.lstrip("\ufeff")
        except UnicodeError as error:
            raise InputError(
                f"{path} is not valid {encoding} ({first_line(error)}); save it as UTF-8"
            ) from error


def detect_encoding(path: Path) -> str:
    """By its mark, else UTF-8 if all of it is, else Windows-1252 if that is plausible."""
    with _opened(path) as file:
        head = file.read(4096)
        for signature, kind in _NOT_TEXT.items():
            if head.startswith(signature):
                raise InputError(f"{path} is not a text file: it is {kind}")
        for mark, encoding in _MARKS:
            if head.startswith(mark):
                return encoding
        even, odd = head[::2].count(0), head[1::2].count(0)
        if abs(even - odd) > len(head) / 8:
            return "utf-16-be" if even > odd else "utf-16-le"
        file.seek(0)
        return _utf8_or_windows(path, file)


def _utf8_or_windows(path: Path, file: BinaryIO) -> str:
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    valid = invalid = in_runs = lines = 0
    first_bad = None
    while True:
        chunk = file.read(_CHUNK)
        text = decoder.decode(chunk, final=not chunk)
        if not text.isascii():
            strays = list(re.finditer("[\udc80-\udcff]+", text))
            if strays and first_bad is None:
                first_bad = lines + text.count("\n", 0, strays[0].start()) + 1
            lengths = [len(stray[0]) for stray in strays]
            invalid += sum(lengths)
            in_runs += sum(length for length in lengths if length > 3)
            valid += len(text) - len(text.encode("ascii", "ignore")) - sum(lengths)
        lines += text.count("\n")
        if not chunk:
            break
    if not invalid:
        return "utf-8"
    # Western text has its accents one or two at a time, and they seldom spell valid UTF-8.
    if valid * 100 > invalid or in_runs * 4 > invalid:
        raise InputError(
            f"{path}, row {first_bad}: is not UTF-8, and the file does not read as Windows-1252 "
            "either (it mixes encodings, or uses another); save it as UTF-8"
        )
    return "cp1252"


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield cast(BinaryIO, file)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"cannot read {path}: {cause}") from error
