"""lenstap causal"""

from pathlib import Path
from typing import Any

import click

from lenstap.cli import options
from lenstap.cli.options import ModelChoice
from lenstap.cli.output import Output
from lenstap.core.errors import InputError
from lenstap.readers.contexts import FORMATS
from lenstap.studies.builtin import load_contexts
from lenstap.studies.causal.inputs import check_senses


@click.command("causal")
@click.argument("file", type=options.INPUT)
@click.option("--format", type=click.Choice(FORMATS), help="Layout of FILE.  [default: detected]")
@click.option(
    "--contrast",
    metavar="SENSE=TOKEN",
    multiple=True,
    help="A token that the sense makes likely, with its leading space. Repeat it for every sense."
    "  [default: learned on the other folds]",
)
@click.option("--suffix", default="", help="Text after the word; logits are read at its end.")
@click.option(
    "--subspace",
    type=click.Choice(("means", "das")),
    default="means",
    show_default=True,
    help="Differences of the sense means, or a subspace learned from there.",
)
@click.option("--folds", type=click.IntRange(2), default=5, show_default=True)
@click.option(
    "--max-per-sense",
    type=click.IntRange(2),
    default=100,
    show_default=True,
    help="Test a seeded sample of at most this many contexts.",
)
@click.option("--window", type=click.IntRange(2), help="Keep this many tokens, up to the word.")
@options.model()
@options.bos
@options.seed
@options.skip_bad_rows
@options.memory_mb
@options.fast
@options.output
def command(
    file: Path,
    format: str | None,
    contrast: tuple[str, ...],
    model: ModelChoice,
    skip_bad_rows: bool,
    out: Output,
    **settings: Any,
) -> None:
    """Test whether the separation between senses drives the logits.

    FILE has text, word and sense. After an interruption, the same command resumes.
    """
    tokens = _by_sense(contrast)
    contexts = load_contexts(file, format=format, skip_bad_rows=skip_bad_rows)
    contexts = check_senses(contexts, tokens, skip_bad_rows=skip_bad_rows)
    out.check(ignore=options.HOW)
    network, tokenizer = model.load(ranks=True)

    from lenstap.studies.causal.study import causal

    result = causal(
        network,
        contexts,
        contrast=tokens,
        tokenizer=tokenizer,
        skip_bad_rows=skip_bad_rows,
        checkpoint=out.work_folder(),
        split_ranks=True,
        progress=out.progress,
        **settings,
    )
    out.finish(result)


def _by_sense(flags: tuple[str, ...]) -> dict[str, list[str]] | None:
    tokens: dict[str, list[str]] = {}
    for flag in flags:
        sense, _, token = flag.partition("=")
        if not token:
            raise InputError(f"--contrast takes SENSE=TOKEN, as in 'metal= pipe'; got {flag!r}")
        tokens.setdefault(sense.strip(), []).append(token)
    return tokens or None
