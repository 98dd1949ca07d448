"""`lenstap corpus`."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from lenstap.cli import options
from lenstap.cli.options import ModelChoice
from lenstap.cli.output import Output
from lenstap.core.errors import InputError
from lenstap.readers.corpus import read_corpus

_COUNT = click.IntRange(1)


@click.command("corpus")
@click.argument("file", type=options.INPUT)
@options.model(multiple=True)
@click.option("--column", default="text", show_default=True, help="Field that holds the text.")
@click.option("--length", type=_COUNT, metavar="N", help="Longest sequence.  [default: 256]")
@click.option("--concatenate", is_flag=True, help="Run the texts together, and cut at --length.")
@click.option("--max-tokens", type=_COUNT, metavar="N", help="Read only the first N tokens.")
@click.option(
    "--batch-tokens",
    type=_COUNT,
    metavar="N",
    default=2048,
    show_default=True,
    help="Tokens in one forward call.",
)
@options.threshold
@options.bos
@options.seed
@options.skip_bad_rows
@options.output
def command(
    file: Path,
    models: tuple[ModelChoice, ...],
    column: str,
    skip_bad_rows: bool,
    out: Output,
    **settings: Any,
) -> None:
    """Measure anisotropy and drift over a whole corpus.

    FILE is text, JSON Lines, Parquet or CSV. It may also be a stored run, which needs no model.
    """
    if file.is_dir() or file.suffix.lower() in (".h5", ".hdf5"):
        _over_run(file, out, settings)
        return
    texts = read_corpus(file, column, skip_bad_rows=skip_bad_rows)
    out.check()

    from lenstap.instrument.model.loading import load_config
    from lenstap.studies.corpus.probes import CorpusResult
    from lenstap.studies.corpus.study import corpus

    for model in models[1:]:  # A misspelt name should not wait for the models before it.
        load_config(model.name, revision=model.revision, trust_remote_code=model.trust_remote_code)
    results: list[CorpusResult] = []
    for model in models:
        if results:
            out.keep(CorpusResult.join(results))
        network, tokenizer = model.load()
        results.append(
            corpus(network, texts, tokenizer=tokenizer, progress=out.progress, **settings)
        )
        del network
    out.finish(CorpusResult.join(results))


def _over_run(path: Path, out: Output, settings: dict[str, Any]) -> None:
    from lenstap.instrument.store.run import load

    run = load(path)
    if click.get_current_context().get_parameter_source("model") is not ParameterSource.DEFAULT:
        raise InputError(f"{path} is a stored run of {run.model}, so it takes no --model")
    out.check()

    from lenstap.studies.corpus.study import corpus

    out.finish(corpus(run, **settings))
