"""Reading a text file in whatever encoding it was saved."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

import chardet

from lenstap.core.errors import InputError, first_line, warn

#: The most that is read into memory at once. Streamed corpora may be any size.
MAX_BYTES = 256 * 2**20
MAX_LINE_CHARACTERS = 16 * 2**20

_BLOCK = 2**18
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1252", "cp932", "gb18030", "cp1251", "cp949"),
)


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
        while block := file.read(_BLOCK):
            if encoding is None and (not block.isascii() or b"\0" in block):
                block += file.read(_BLOCK)  # Its first such character may stand at the very end.
                found = chardet.detect(block, include_encodings=_ENCODINGS, max_bytes=len(block))
                encoding = found["encoding"] or "utf-8"
                decoder = codecs.getincrementaldecoder(encoding)()
                if not encoding.lower().startswith("utf"):
                    warn(f"{path} is read as {encoding}, which is a guess; save it as UTF-8")
            try:
                text = line_ends.decode(decoder.decode(block, final=len(block) < _BLOCK))
            except UnicodeDecodeError as error:
                raise _not_text(path, row + block.count(b"\n", 0, error.start), encoding) from error
            if (at := text.find("\0")) >= 0:
                raise _not_text(path, row + text.count("\n", 0, at), encoding)
            row += text.count("\n")
            yield text
    yield line_ends.decode("", final=True)


def _not_text(path: Path, row: int, encoding: str | None) -> InputError:
    return InputError(
        f"{path}, row {row}: is not {encoding} text. Save it as UTF-8; from a spreadsheet, save "
        "the table as CSV"
    )


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield cast(BinaryIO, file)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"cannot read {path}: {cause}") from error
