"""lenstap patch"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from lenstap.cli import options
from lenstap.cli.options import Command, ModelChoice
from lenstap.cli.output import Output
from lenstap.core.errors import InputError, warn
from lenstap.instrument.model.sites import BLOCK_SITES
from lenstap.readers.prompt_pairs import PromptPair, read_prompt_pairs
from lenstap.readers.rows import gather


def _choice(name: str, choices: tuple[str, ...], help: str) -> Callable[[Command], Command]:
    kind = click.Choice(choices)
    return click.option(name, type=kind, default=choices[0], show_default=True, help=help)


@click.command("patch")
@click.argument("file", type=options.INPUT)
@_choice("--site", tuple(BLOCK_SITES), "What to patch.")
@_choice("--direction", ("denoise", "noise"), "Clean into corrupt, or corrupt into clean.")
@_choice("--metric", ("logit_diff", "kl"), "What to read at the last token.")
@_choice("--method", ("exact", "attribution"), "Attribution is a quick first-order estimate.")
@click.option("--layer", "layers", type=click.IntRange(0), multiple=True, help="Only these layers.")
@click.option(
    "--by-position/--all-positions",
    default=None,
    help="One position at a time, or all at once.  [default: all at once for heads only]",
)
@click.option("--align", type=click.Choice(("start", "end")), help="Where positions count from.")
@options.model()
@options.bos
@options.seed
@options.skip_bad_rows
@options.memory_mb
@options.fast
@options.output
def command(
    file: Path,
    layers: tuple[int, ...],
    model: ModelChoice,
    skip_bad_rows: bool,
    out: Output,
    **settings: Any,
) -> None:
    """Sweep activation patches between clean and corrupt prompts.

    FILE has clean and corrupt and, for a logit difference, right and wrong: single tokens, with
    their leading spaces. After an interruption, the same command resumes.
    """
    with_answers = settings["metric"] == "logit_diff"
    pairs, unread = read_prompt_pairs(file, with_answers=with_answers, skip_bad_rows=skip_bad_rows)
    _warn_about_spaces(pairs)
    out.check(ignore=options.HOW)
    network, tokenizer = model.load()

    from lenstap.instrument.model.anatomy import Anatomy
    from lenstap.interventions.engine.prompts import Speller
    from lenstap.interventions.sweeps.sweep import sweep

    speller = Speller(network, Anatomy.of(network), tokenizer, settings["bos"])

    def fits_model(pair: PromptPair) -> PromptPair:
        try:
            speller.prompt(pair.clean, "clean")
            speller.prompt(pair.corrupt, "corrupt")
            for answer in pair.answers:
                speller.token(answer, "an answer")
        except InputError as error:
            raise InputError(f"{pair.origin}: {error}") from None
        return pair

    pairs, unfit = gather(pairs, fits_model, name=str(file), skip_bad_rows=skip_bad_rows)
    result = sweep(
        network,
        [pair.clean for pair in pairs],
        [pair.corrupt for pair in pairs],
        answers=[pair.answers for pair in pairs] if with_answers else None,
        layers=layers or None,
        details=True,
        tokenizer=tokenizer,
        checkpoint=out.work_folder(),
        progress=out.progress,
        **settings,
    )
    if n_skipped := len(unread) + len(unfit):
        caveat = f"{n_skipped} bad row(s) were skipped, and pair numbers count only the others."
        result = replace(result, caveats=(*result.caveats, caveat))
    out.finish(result)


def _warn_about_spaces(pairs: list[PromptPair]) -> None:
    """A tokenizer minds the spaces that a spreadsheet hides. Each fault is named once."""
    faults: dict[str, str] = {}
    for pair in pairs:
        if pair.clean[-1].isalnum() and any(answer[0].isalnum() for answer in pair.answers):
            fault = "an answer has no leading space, so it continues the prompt's last word"
            faults.setdefault(fault, pair.origin)
        if " " in (pair.clean[-1], pair.corrupt[-1]):
            fault = "a prompt ends with a space, so the metric is read after that space"
            faults.setdefault(fault, pair.origin)
    for fault, origin in faults.items():
        warn(f"{origin}: {fault}")
