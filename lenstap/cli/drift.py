"""`lenstap drift FILE`."""

from pathlib import Path
from typing import Any

import click

from lenstap.cli import options
from lenstap.cli.options import ModelChoice
from lenstap.cli.output import Output
from lenstap.readers.corpus import read_corpus
from lenstap.studies.builtin import read_contexts
from lenstap.studies.drift import settings


@click.command("drift")
@click.argument("file", type=options.INPUT)
@options.model(multiple=True)
@options.contexts_format
@options.choice("--pooling", settings.POOLINGS, "Where to read a word of several tokens.")
@options.threshold
@click.option(
    "--baseline",
    type=options.INPUT,
    metavar="CORPUS",
    help="Ordinary text for the adjusted and z-scored forms.  [default: FILE's other tokens]",
)
@options.count(
    "--baseline-tokens", "Tokens sampled for the baseline.", settings.BASELINE_TOKENS, least=2
)
@options.count(
    "--detail",
    "Contexts for the lens, attribution and trajectory picture.",
    settings.DETAIL,
    least=0,
)
@options.count("--max-pairs", "Pairs in context.csv; more are sampled.", settings.MAX_PAIRS)
@options.count("--permutations", "Shuffles of the senses behind each p.", settings.PERMUTATIONS)
@options.columns
@options.bos
@options.seed
@options.skip_bad_rows
@options.output
def command(
    file: Path,
    models: tuple[ModelChoice, ...],
    format: str | None,
    baseline: Path | None,
    columns: dict[str, str] | None,
    skip_bad_rows: bool,
    out: Output,
    **choices: Any,
) -> None:
    """Follow marked words through every state of a model.

    FILE is a table with the columns text and word, and optionally sense, id, occurrence, start
    and group; or RAW-C, WiC or CoarseWSD-20; or builtin:light or builtin:lead-bank. Rows of text
    and label, with no word, are read at their last token.
    """
    contexts = read_contexts(file, format=format, columns=columns, skip_bad_rows=skip_bad_rows)
    settings.require_within_limit(contexts)
    corpus = baseline and read_corpus(baseline, skip_bad_rows=skip_bad_rows)
    out.check()

    from lenstap.studies.drift.comparison import compare_models
    from lenstap.studies.drift.study import DriftResult, drift

    for model in models[1:]:
        model.require_found()

    def study(model: ModelChoice) -> DriftResult:
        network, tokenizer = model.load()
        return drift(
            network,
            contexts,
            tokenizer=tokenizer,
            baseline=corpus,
            skip_bad_rows=skip_bad_rows,
            progress=out.progress,
            **choices,
        )

    results = [study(models[0])]
    for model in models[1:]:
        out.keep(*results)
        results.append(study(model))
    out.finish(*([compare_models(results)] if models[1:] else []), *results)
