"""Reading a text file in whatever encoding it was saved."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from pathlib import Path
from typing import BinaryIO, cast

from charset_normalizer import from_bytes

from lenstap.core.errors import InputError, first_line

#: The most that is read into memory at once. Streamed corpora may be any size.
MAX_BYTES = 256 * 2**20
MAX_LINE_CHARACTERS = 16 * 2**20

_BLOCK = 2**18
_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_32"]  # The last two go by their mark.
_UNMARKED_WIDE = ["utf_16_le", "utf_16_be"]
_UNUSUAL = re.compile(r"[^\t\n\r -~]")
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
    blocks, size = [], 0
    for block in _decoded(path):
        size += len(block)
        require_within_limit(path, size)  # A compressed file is larger than it looks.
        blocks.append(block)
    # Joining files leaves byte-order marks inside, and DOS tools end a file with Ctrl-Z.
    text = "".join(blocks).replace("\n\ufeff", "\n").lstrip("\ufeff").removesuffix("\x1a")
    if not text or text.isspace():
        raise InputError(f"{path} is empty")
    return text


def read_lines(path: Path, *, longest: int = MAX_LINE_CHARACTERS) -> Iterator[str]:
    """The lines of a file of any size, without their ends or byte-order marks."""
    begun, count = "", 0
    for block in _decoded(path):
        *lines, rest = (begun + block).split("\n")
        for number, line in enumerate([*lines, rest], count + 1):
            if len(line) > longest:
                raise InputError(
                    f"{path}, row {number}: the line is over the limit of {longest:,} "
                    "characters; put each text on a line of its own"
                )
        yield from (line.lstrip("\ufeff") for line in lines)
        begun, count = rest, count + len(lines)
    if begun:
        yield begun.lstrip("\ufeff")


def _decoded(path: Path) -> Iterator[str]:
    """Blocks of text. The first that is more than ASCII settles the encoding."""
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    encoding, decoder, row = None, codecs.getincrementaldecoder("ascii")(), 1
    with _opened(path) as file:
        while block := _whole_characters(file):
            for signature, kind in _NOT_TEXT.items():
                if row == 1 and block.startswith(signature):
                    raise InputError(f"{path} is not a text file: it is {kind}")
            if encoding is None and (not block.isascii() or b"\0" in block):
                encoding = _encoding_of(block)
                decoder = codecs.getincrementaldecoder(encoding)()
            try:
                text = line_ends.decode(decoder.decode(block, final=len(block) < _BLOCK))
            except UnicodeDecodeError as error:
                raise _unreadable(path, row + block.count(b"\n", 0, error.start)) from error
            if encoding == "cp1252" and not _is_western(block):
                raise _unreadable(path, row + re.split(rb"[\x80-\xff]", block)[0].count(b"\n"))
            if (at := text.find("\0")) >= 0:
                row += text.count("\n", 0, at)
                raise InputError(f"{path}, row {row}: holds NUL bytes, so it is not text")
            row += text.count("\n")
            yield text
    yield line_ends.decode("", final=True)


def _encoding_of(block: bytes) -> str:
    # The library's own ranking refuses short French, and takes a no-break space for UTF-16. So it
    # lists every reading, and the one with the fewest unusual characters is taken.
    allowed = _ENCODINGS + _UNMARKED_WIDE * (b"\0" in block)
    readings = from_bytes(block, cp_isolation=allowed, threshold=inf, preemptive_behaviour=False)
    best = min(readings, key=lambda reading: len(_UNUSUAL.findall(str(reading))), default=None)
    return best.encoding if best else "utf_8"


def _is_western(block: bytes) -> bool:
    """Nearly any bytes pass for Windows-1252, but real accents come singly, and are no UTF-8."""
    runs = list(map(len, re.findall(rb"[\x80-\xff]+", block)))
    as_utf8 = len(block.decode(errors="ignore")) - (len(block) - sum(runs))
    return max(4 * sum(run for run in runs if run > 3), 100 * as_utf8) <= sum(runs)


def _whole_characters(file: BinaryIO) -> bytes:
    """A block that ends neither inside a character of UTF-8 nor between two surrogates."""
    block = bytearray(file.read(_BLOCK))
    while _BLOCK <= len(block) < MAX_BYTES and (block[-1] > 0x7F or 0xD8 <= block[-2] <= 0xDB):
        if not (more := file.read(4)):
            break
        block += more
    return bytes(block)


def _unreadable(path: Path, row: int) -> InputError:
    return InputError(
        f"{path}, row {row}: is not UTF-8, and the file does not read as Windows-1252 either (it "
        "mixes encodings, or uses another); save it as UTF-8"
    )


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield cast(BinaryIO, file)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"cannot read {path}: {cause}") from error
