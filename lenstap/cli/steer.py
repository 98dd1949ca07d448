"""lenstap steer"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from lenstap.cli import options
from lenstap.cli.options import ModelChoice
from lenstap.cli.output import Output
from lenstap.core.errors import InputError, require_choice
from lenstap.readers.corpus import read_corpus
from lenstap.studies.builtin import read_contexts
from lenstap.studies.causal.inputs import check_senses

_WORD = re.compile(r"\w+")
_SLICE = re.compile(r"(-?\d+)?:(-?\d+)?")


def _positions(_: click.Context, __: click.Parameter, given: str | None) -> list[Any] | None:
    def position(part: str) -> Any:
        if ends := _SLICE.fullmatch(part):
            return {"start": ends[1] and int(ends[1]), "stop": ends[2] and int(ends[2])}
        return int(part) if re.fullmatch(r"-?\d+", part) else part

    return None if given is None else [position(part.strip()) for part in given.split(",")]


@click.command("steer")
@click.argument("file", type=options.INPUT)
@click.argument("prompts", type=options.INPUT)
@click.option("--toward", required=True, metavar="LABEL", help="The label to steer toward.")
@click.option(
    "--words", metavar="A,B,...", help="Score a text by the share of its words in this list."
)
@click.option("--regex", help="Or by the share of its characters that this pattern matches.")
@click.option(
    "--read",
    metavar="TOKENS",
    callback=_positions,
    help="The tokens of FILE to average, as in assistant, 1: or -1.  [default: the word's last, "
    "or the text's]",
)
@click.option(
    "--positions",
    metavar="TOKENS",
    default="generated",
    show_default=True,
    callback=_positions,
    help="The tokens to push.",
)
@options.states
@click.option(
    "--strength",
    "strengths",
    type=float,
    multiple=True,
    default=(0.25, 0.5, 1, 2),
    show_default=True,
    help="Repeatable.",
)
@options.count("--max-new-tokens", "Most tokens in a generated text.", default=32)
@click.option("--temperature", type=click.FloatRange(0), default=0.0, help="[default: 0, greedy]")
@options.number(
    "--max-loss-rise",
    click.FloatRange(0),
    1.0,
    "A larger rise in the unsteered model's loss is damage.",
)
@options.columns
@options.column
@options.model()
@options.bos
@options.seed
@options.skip_bad_rows
@options.memory_mb
@options.output
def command(
    file: Path,
    prompts: Path,
    toward: str,
    words: str | None,
    regex: str | None,
    read: list[Any] | None,
    states: tuple[int, ...],
    columns: dict[str, str] | None,
    column: str,
    model: ModelChoice,
    skip_bad_rows: bool,
    out: Output,
    **settings: Any,
) -> None:
    """Steer generated text with a direction, and measure the behaviour and its cost.

    FILE has text and label, and gives the directions. PROMPTS has a text or a chat in each row;
    a verdict needs twelve. After an interruption, the same command resumes.
    """
    score = _score(words, regex)
    contexts = read_contexts(file, columns=columns, skip_bad_rows=skip_bad_rows)
    contexts = check_senses(contexts, None, skip_bad_rows=skip_bad_rows)
    require_choice("--toward", toward, tuple(sorted({str(one.sense) for one in contexts})))
    texts = list(read_corpus(prompts, column, skip_bad_rows=skip_bad_rows))
    out.check(ignore=options.HOW)
    network, tokenizer = model.load(ranks=True)

    from lenstap.core import ranks
    from lenstap.studies.steering.directions import directions
    from lenstap.studies.steering.sweep import steering_sweep

    both = {name: settings.pop(name) for name in ("bos", "seed", "memory_mb")}
    both |= {"tokenizer": tokenizer, "progress": out.progress, "states": states or None}
    found = directions(network, contexts, positions=read, skip_bad_rows=skip_bad_rows, **both)
    found = ranks.gather(found)[0]  # Unlike devices round differently, and ranks must agree.
    settings |= {"checkpoint": out.work_folder(), "split_ranks": True}
    result = steering_sweep(network, found, texts, toward=toward, score=score, **both, **settings)
    out.finish(result, found)


def _score(words: str | None, regex: str | None) -> Callable[[str], float]:
    if bool(words) == bool(regex):
        raise InputError("give one of --words and --regex, to score the texts by")
    if regex:
        try:
            pattern = re.compile(regex)
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(f"--regex {regex!r} is not a regular expression: {error}") from None
        return lambda text: 1 - len(pattern.sub("", text)) / len(text) if text else 0.0
    wanted = {word.strip().casefold() for word in str(words).strip(", ").split(",")}
    if odd := sorted(word for word in wanted if not _WORD.fullmatch(word)):
        raise InputError(f"--words takes single words, and {odd[0]!r} is none; use --regex")

    def share(text: str) -> float:
        own = _WORD.findall(text.casefold())
        return sum(word in wanted for word in own) / max(len(own), 1)

    return share
