"""lenstap causal"""

from pathlib import Path
from typing import Any

import click

from lenstap.cli import options
from lenstap.cli.options import ModelChoice
from lenstap.cli.output import Output
from lenstap.studies.builtin import read_contexts
from lenstap.studies.causal.inputs import check_senses


@click.command("causal")
@click.argument("file", type=options.INPUT)
@options.contexts_format
@options.contrast
@click.option(
    "--suffix", default="", help="Text to put at the end; logits are read at its last token."
)
@options.choice(
    "--read",
    ("word", "end"),
    "Drop the text after the word, or keep it and read the logits at its end.",
)
@options.choice(
    "--subspace",
    ("means", "probe", "das"),
    "Differences of the means, a logistic probe, or a search by gradient descent.",
)
@click.option(
    "--placebos/--no-placebos",
    default=None,
    help="Rank the word among 19 plain nouns in its place at every state, or at none. By default, "
    "at one state that drives.",
)
@click.option(
    "--components",
    is_flag=True,
    help="Find the heads and MLPs that write and read the subspace, where its effect is largest.",
)
@options.states
@click.option(
    "--detail/--no-detail",
    default=True,
    help="--no-detail runs only what the verdicts rest on, about four times as fast.",
)
@options.count("--folds", "Cross-fitting folds.", default=5, least=2)
@options.count(
    "--max-per-sense", "Test a seeded sample of at most this many.", default=100, least=2
)
@options.count("--window", "Keep this many tokens, up to the word.", least=2)
@options.columns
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
    contrast: dict[str, list[str]] | None,
    states: tuple[int, ...],
    columns: dict[str, str] | None,
    model: ModelChoice,
    skip_bad_rows: bool,
    out: Output,
    **settings: Any,
) -> None:
    """Test whether the separation between senses or labels drives the logits.

    FILE has text and sense (or label), and may have word and answer. After an interruption,
    the same command resumes.
    """
    contexts = read_contexts(file, format=format, columns=columns, skip_bad_rows=skip_bad_rows)
    contexts = check_senses(contexts, contrast, skip_bad_rows=skip_bad_rows)
    out.check(ignore=options.HOW)
    network, tokenizer = model.load(ranks=True)

    from lenstap.studies.causal.study import causal

    result = causal(
        network,
        contexts,
        contrast=contrast,
        states=states or None,
        tokenizer=tokenizer,
        skip_bad_rows=skip_bad_rows,
        checkpoint=out.work_folder(),
        split_ranks=True,
        progress=out.progress,
        **settings,
    )
    out.finish(result)
