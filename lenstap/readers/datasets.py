"""RAW-C, WiC and CoarseWSD-20, in the layouts that their authors publish."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from lenstap.core.errors import InputError
from lenstap.instrument.text.words import WordInContext
from lenstap.readers.context_set import Contexts, RatedPair, named
from lenstap.readers.rows import InputRow, parse_rows
from lenstap.readers.table import InputTable
from lenstap.readers.text import read_text

RAWC_COLUMNS = ("word", "sentence1", "sentence2", "mean_relatedness")
DATA_SUFFIX = ".data.txt"
_CLASSES = "classes_map.txt"
_KINDS = {"N": "noun", "V": "verb"}
_TRUTH = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}

Paired = tuple[WordInContext, WordInContext, RatedPair]


def rawc_contexts(table: InputTable, skip_bad_rows: bool) -> Contexts:
    """Each sentence once, though it stands in three pairs."""

    def side(row: InputRow, number: int) -> WordInContext:
        # `word` is the lemma and `string` its form in the sentences. M1_a is meaning 1.
        context = WordInContext(
            row.text(f"sentence{number}"),
            row.optional_text("string") or row.text("word"),
            sense=(row.optional_text(f"v{number}") or "").partition("_")[0] or None,
            lemma=row.text("word").lower(),
            origin=row.origin,
        )
        context.span()
        return context

    def parse(row: InputRow) -> Paired:
        if (rating := row.number("mean_relatedness")) is None:
            raise row.error("mean_relatedness holds no number")
        same = _TRUTH.get(row.verbatim("same").strip().lower())
        kind = _KINDS.get(row.verbatim("class").strip().upper())
        return side(row, 1), side(row, 2), RatedPair(0, 0, rating, same, None, kind)

    paired, skipped = table.parse(parse, skip_bad_rows=skip_bad_rows)
    return _from_pairs(table.name, "rawc", paired, skipped)


def read_wic(path: Path, skip_bad_rows: bool) -> Contexts:
    """One data file, or all the splits in a folder."""

    def parse(row: InputRow) -> Paired:
        cells = row.text("line").split("\t")
        if len(cells) != 5 or not (indices := re.fullmatch(r"(\d+)-(\d+)", cells[2].strip())):
            raise row.error("expected word, part of speech, index1-index2 and two texts, by tabs")
        gold = row.optional_text("gold")
        if gold is not None and gold.lower() not in _TRUTH:
            raise row.error(f"the gold label is {gold!r}, not T or F")
        lemma, kind, sides = cells[0].strip(), _KINDS.get(cells[1].strip().upper()), []
        for text, index in zip(cells[3:], map(int, indices.groups()), strict=True):
            tokens = list(re.finditer(r"\S+", text))
            if index >= len(tokens):
                raise row.error(f"the index is {index}, but {text!r} has {len(tokens)} words")
            # The index is all there is to go on: "be" may stand in the text as "were".
            form, start = tokens[index][0], tokens[index].start()
            sides.append(WordInContext(text, form, start=start, lemma=lemma, origin=row.origin))
        same = None if gold is None else _TRUTH[gold.lower()]
        return sides[0], sides[1], RatedPair(0, 0, None, same, row.text("split"), kind)

    rows = (row for file in _data_files(path, "*") for row in _labelled_lines(file))
    paired, skipped = parse_rows(rows, parse, name=str(path), skip_bad_rows=skip_bad_rows)
    return _from_pairs(str(path), "wic", paired, skipped)


def read_coarsewsd(path: Path, skip_bad_rows: bool) -> Contexts:
    """One data file, one word's folder, or the folder that holds the words."""
    files = _data_files(path, "*", "*/*")
    senses = {file.parent: _sense_names(file.parent) for file in files}
    words = {folder: _word_of(folder, names) for folder, names in senses.items()}

    def parse(item: tuple[Path, InputRow]) -> tuple[WordInContext, str]:
        folder, row = item
        word, split = words[folder], row.text("split")
        if not (cells := re.fullmatch(r"(\d+)\t(.*)", row.text("line"))):
            raise row.error("expected an index, a tab and a sentence")
        sense = row.optional_text("gold")
        if sense is not None and senses[folder]:
            if sense not in senses[folder]:
                raise row.error(f"class {sense!r} is not in {_CLASSES}")
            sense = senses[folder][sense].removeprefix(f"{word}_")
        start = _indexed_word(row, cells[2], word, int(cells[1]))
        identifier = f"{word}-{split}-{row.text('number')}"
        context = WordInContext(cells[2], word, sense, identifier, start=start, origin=row.origin)
        return context, split

    rows = ((file.parent, row) for file in files for row in _labelled_lines(file))
    found, skipped = parse_rows(rows, parse, name=str(path), skip_bad_rows=skip_bad_rows)
    contexts, splits = zip(*found, strict=True)
    return Contexts(named(contexts), str(path), "coarsewsd", splits=splits, skipped=skipped)


def detect_data_set(path: Path) -> str:
    """Whether it is "wic" or "coarsewsd", by its first lines: they name their files alike."""
    file = _data_files(path, "*", "*/*")[0]
    for line in read_text(file).strip().split("\n")[:20]:
        if re.match(r"\d+\t[^\t]+$", line):
            return "coarsewsd"
        if re.match(r"[^\t]+\t[^\t]+\t\d+-\d+\t", line):
            return "wic"
    raise InputError(f"{file} has the lines of neither WiC nor CoarseWSD-20")


def _data_files(path: Path, *patterns: str) -> list[Path]:
    if not path.is_dir():
        return [path]
    for pattern in patterns:
        if files := list(path.glob(pattern + DATA_SUFFIX)):
            return sorted(files, key=lambda f: (f.parent, not f.name.startswith("train"), f.name))
    raise InputError(
        f"{path} is a folder without *{DATA_SUFFIX} files, so it is neither WiC nor CoarseWSD-20; "
        "give the contexts file itself"
    )


def _labelled_lines(file: Path) -> Iterator[InputRow]:
    """The lines of a data file, each with its line of the gold file if there is one."""
    split = file.name.partition(".")[0]
    lines = [(n, line) for n, line in enumerate(read_text(file).split("\n"), 1) if line.strip()]
    gold_file = file.with_name(file.name.replace(DATA_SUFFIX, ".gold.txt"))
    gold: Sequence[str | None] = [None] * len(lines)
    if gold_file != file and gold_file.exists():
        gold = read_text(gold_file).split()
        if len(gold) != len(lines):
            raise InputError(f"{file} has {len(lines)} rows, but {gold_file} has {len(gold)}")
    for (number, line), label in zip(lines, gold, strict=True):
        values = {"line": line, "gold": label, "split": split, "number": number}
        yield InputRow(values, f"{file}, row {number}")


def _sense_names(folder: Path) -> dict[str, str]:
    file = folder / _CLASSES
    if not file.exists():
        return {}
    text = read_text(file)
    try:
        return {str(number): str(name) for number, name in json.loads(text).items()}
    except (ValueError, AttributeError) as error:
        raise InputError(f"{file} is not a JSON object of class numbers and names") from error


def _word_of(folder: Path, senses: dict[str, str]) -> str:
    """The word that every class name starts with, or else the folder's name."""
    prefixes = {name.partition("_")[0] for name in senses.values()}
    return prefixes.pop() if len(prefixes) == 1 else folder.resolve().name


def _indexed_word(row: InputRow, text: str, word: str, index: int) -> int:
    # A few sentences hold double or no-break spaces, and the index is right only by one count.
    for pattern in (r"\S+", r"(?<![^ ])[^ ]*"):
        tokens = list(re.finditer(pattern, text))
        if index < len(tokens) and tokens[index][0].lower() == word:
            return tokens[index].start()
    starts = [token.start() for token in re.finditer(r"\S+", text) if token[0].lower() == word]
    if len(starts) != 1:
        raise row.error(f"word {index} is not {word!r}, which occurs {len(starts)} times")
    return starts[0]


def _from_pairs(name: str, format: str, paired: list[Paired], skipped: tuple[str, ...]) -> Contexts:
    index: dict[WordInContext, int] = {}
    pairs = tuple(
        replace(pair, a=index.setdefault(a, len(index)), b=index.setdefault(b, len(index)))
        for a, b, pair in paired
    )
    return Contexts(named(list(index)), name, format, pairs, skipped=skipped)
