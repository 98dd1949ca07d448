"""`lenstap compare`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from lenstap.cli import options
from lenstap.cli.options import ModelChoice
from lenstap.cli.output import Output
from lenstap.core.errors import InputError
from lenstap.readers.corpus import read_corpus
from lenstap.studies.builtin import read_contexts


@click.command("compare")
@click.argument("inputs", metavar="[FILE | RUN RUN...]", type=options.INPUT, nargs=-1)
@options.model(multiple=True)
@click.option("--contexts", type=options.INPUT, help="Run the causal test on these, in each model.")
@options.contrast
@options.states
@click.option("--skip-first", is_flag=True, help="Leave out each sequence's first token.")
@options.length(256)
@options.max_tokens
@options.columns
@options.bos
@options.skip_bad_rows
@options.memory_mb
@options.output
def command(
    inputs: tuple[Path, ...],
    models: tuple[ModelChoice, ...],
    contexts: Path | None,
    contrast: dict[str, list[str]] | None,
    states: tuple[int, ...],
    columns: dict[str, str] | None,
    skip_bad_rows: bool,
    out: Output,
    **settings: Any,
) -> None:
    """Measure what training changed, state by state.

    Give a FILE of texts and --model twice or more, or else two or more stored runs of the same
    tokens. The first is the base, which the others are held against. --columns applies to
    --contexts if they are given, and otherwise to FILE. --model NAME@REVISION takes that revision
    of a hub model, as in EleutherAI/pythia-160m@step1000.
    """
    settings |= {"states": states or None, "progress": out.progress}
    if contrast and contexts is None:
        raise InputError("--contrast is the causal test's readout, and needs --contexts")
    if len(inputs) > 1 and len(models) == 1:
        out.finish(_of_runs(inputs, out, settings | {"contexts": contexts}))
        return
    if len(models) < 2 or len(inputs) > 1 or not (inputs or contexts):
        raise InputError("give a FILE and --model twice or more, or else two or more stored runs")
    if contexts is not None:
        settings["contexts"] = read_contexts(contexts, columns=columns, skip_bad_rows=skip_bad_rows)
        settings["test"], columns = {"contrast": contrast, "skip_bad_rows": skip_bad_rows}, None
    texts = read_corpus(inputs[0], columns=columns, skip_bad_rows=skip_bad_rows) if inputs else None
    out.check(ignore=options.HOW)

    from lenstap.studies.compare.study import compare

    names = [model.name for model in models[1:]]
    base, *others = map(_at_revision, models)
    for other in others:
        other.require_found()
    network, tokenizer = base.load()
    loaders = {name: other.load_weights for name, other in zip(names, others, strict=True)}
    out.finish(compare(network, loaders, texts, tokenizer=tokenizer, **settings))


def _at_revision(model: ModelChoice) -> ModelChoice:
    name, at, revision = model.name.partition("@")
    if not at or Path(model.name).expanduser().exists():
        return model
    return replace(model, name=name, revision=revision)


def _of_runs(paths: tuple[Path, ...], out: Output, settings: dict[str, Any]) -> Any:
    from lenstap.instrument.store.run import load

    base, *others = map(load, paths)
    out.check(ignore=options.HOW)

    from lenstap.studies.compare.study import compare

    return compare(base, others, **settings)
