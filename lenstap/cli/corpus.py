"""`lenstap corpus`."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from lenstap.cli import options
from lenstap.cli.options import ModelChoice
from lenstap.cli.output import Output
from lenstap.cli.ranks import is_first_rank, join_ranks
from lenstap.core.errors import InputError
from lenstap.readers.corpus import read_corpus


@click.command("corpus")
@click.argument("file", type=options.INPUT)
@options.model(multiple=True)
@options.column
@options.length("256")
@options.concatenate
@options.max_tokens
@options.batch_tokens(2048)
@options.columns
@options.memory_mb
@click.option("--rotation", is_flag=True, help="Test whether identity is lost or only turned.")
@options.threshold
@options.bos
@options.seed
@options.skip_bad_rows
@options.output
def command(
    file: Path,
    models: tuple[ModelChoice, ...],
    column: str,
    columns: dict[str, str] | None,
    skip_bad_rows: bool,
    out: Output,
    **settings: Any,
) -> None:
    """Measure anisotropy and drift over a whole corpus.

    FILE is text, JSON Lines, Parquet or CSV. It may also be a stored run, which needs no model.
    After an interruption, the same command resumes. Under torchrun, the ranks share the work.
    """
    if file.is_dir() or file.suffix.lower() in (".h5", ".hdf5"):
        _over_run(file, out, settings)
        return
    texts = read_corpus(file, column, columns=columns, skip_bad_rows=skip_bad_rows)
    out.check(ignore=options.HOW)

    from lenstap.studies.corpus.result import CorpusResult
    from lenstap.studies.corpus.study import corpus

    for model in models[1:]:
        model.require_found()
    results: list[CorpusResult] = []
    for model in models:
        if results:
            out.keep(CorpusResult.join(results))
        network, tokenizer = model.load(ranks=True)
        with _resumable(out) as how:
            results.append(corpus(network, texts, tokenizer=tokenizer, **how, **settings))
        del network
    out.finish(CorpusResult.join(results))


def _over_run(path: Path, out: Output, settings: dict[str, Any]) -> None:
    from lenstap.instrument.store.run import load

    run = load(path)
    if click.get_current_context().get_parameter_source("model") is not ParameterSource.DEFAULT:
        raise InputError(f"{path} is a stored run of {run.model}, so it takes no --model")
    out.check(ignore=options.HOW)

    from lenstap.studies.corpus.study import corpus

    join_ranks("cpu")
    with _resumable(out) as how:
        result = corpus(run, **how, **settings)
    out.finish(result)


@contextmanager
def _resumable(out: Output) -> Iterator[dict[str, Any]]:
    """The options with which the study resumes. If it refuses its input, remove the empty work."""
    existed, work = out.path.exists(), out.work_folder()
    try:
        yield {"checkpoint": work, "split_ranks": True, "progress": out.progress}
    except InputError:
        if is_first_rank() and not any(work.glob("*/states-*")):
            shutil.rmtree(work.parent)
            if not existed and not any(out.path.iterdir()):
                out.path.rmdir()
        raise
