"""What the commands that work on a file of prompt pairs share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lenstap.cli import options
from lenstap.cli.options import Command, ModelChoice
from lenstap.cli.output import Output
from lenstap.core.errors import InputError
from lenstap.readers.prompt_pairs import PromptPair, read_prompt_pairs
from lenstap.readers.rows import column_name, parse_rows
from lenstap.readers.table import require_columns

if TYPE_CHECKING:
    from lenstap.core.result import Result

#: Raises InputError for clean and corrupt token ids that a study cannot take.
Check = Callable[[Sequence[int], Sequence[int]], None]


def shared_options(command: Command) -> Command:
    """All that `run_on_pairs` takes from the command line, but for --metric."""
    limit = options.count("--limit", "Only the first N rows.")
    reading = (options.columns, options.where, limit, options.skip_bad_rows)
    running = (options.model(), options.bos, options.memory_mb, options.fast)
    file = click.argument("file", type=options.INPUT)
    return options.with_all((file, *reading, *running, options.output), command)


def run_on_pairs(
    study: Callable[..., "Result"],
    *,
    file: Path,
    columns: dict[str, str] | None,
    where: dict[str, str] | None,
    limit: int | None,
    skip_bad_rows: bool,
    model: ModelChoice,
    out: Output,
    usable: Check | None = None,
    needs_corrupt: bool = True,
    groups: str | None = None,
    **settings: Any,
) -> None:
    """Read the file, load the model, call `study(model, clean, corrupt, answers=, ...)`, and save.

    The settings, `metric` and `bos` among them, go on to the study. So do the values in
    the column `groups`.
    """
    metric = settings["metric"]
    has_answers = metric not in ("kl", "loss")
    pairs, unread = read_prompt_pairs(
        file, with_answers=has_answers, columns=columns, where=where, skip_bad_rows=skip_bad_rows
    )
    pairs = pairs[:limit]
    if needs_corrupt and pairs[0].corrupt is None:
        raise InputError(f"{file} has no corrupt prompts; name their column with --columns")
    if metric in ("logit_diff", "prob_diff") and len(pairs[0].answers) < 2:
        raise InputError(f"{file} has no wrong answers, which {metric} needs")
    if groups is not None:
        groups = column_name(groups)
        require_columns(str(file), list(pairs[0].tags), [[groups]])
    out.check(ignore=options.HOW)
    network, tokenizer = model.load(ranks=True)

    fits = _fit_check(network, tokenizer, settings["bos"], usable)
    pairs, unfit = parse_rows(pairs, fits, name=str(file), skip_bad_rows=skip_bad_rows)
    answers = [pair.answers[0] if metric == "prob" else pair.answers for pair in pairs]
    if groups is not None:
        settings["groups"] = [str(pair.tags.get(groups)) for pair in pairs]
    result = study(
        network,
        [pair.clean for pair in pairs],
        None if pairs[0].corrupt is None else [pair.corrupt for pair in pairs],
        answers=answers if has_answers else None,
        tokenizer=tokenizer,
        checkpoint=out.work_folder(),
        progress=out.progress,
        split_ranks=True,
        **settings,
    )
    if n_skipped := len(unread) + len(unfit):
        caveat = f"{n_skipped} bad row(s) were skipped, and pair numbers count only the others."
        result = replace(result, caveats=(*result.caveats, caveat))
    out.finish(result)


def _fit_check(
    network: Any, tokenizer: Any, bos: bool | None, usable: Check | None
) -> Callable[[PromptPair], PromptPair]:
    from lenstap.instrument.model.anatomy import Anatomy
    from lenstap.instrument.text.prompts import Prompts
    from lenstap.interventions.engine.answers import read_side

    anatomy = Anatomy.of(network)
    prompts = Prompts(network, anatomy, tokenizer, bos)

    def fits_model(pair: PromptPair) -> PromptPair:
        try:
            clean = prompts.read(pair.clean, "clean")
            corrupt = clean if pair.corrupt is None else prompts.read(pair.corrupt, "corrupt")
            for side in pair.answers:
                read_side(anatomy, prompts, clean, side, name="an answer")
            if usable is not None:
                usable(clean.token_ids, corrupt.token_ids)
        except InputError as error:
            raise InputError(f"{pair.origin}: {error}") from None
        return pair

    return fits_model


def equally_long(clean: Sequence[int], corrupt: Sequence[int]) -> None:
    if len(clean) != len(corrupt):
        raise InputError(
            f"the prompts have {len(clean)} and {len(corrupt)} tokens, and must be equally long"
        )


def as_positions(given: tuple[str, ...]) -> list[int | slice | str] | None:
    def one(text: str) -> int | slice | str:
        try:
            ends = [int(end) if end else None for end in text.split(":", 2)]
        except ValueError:
            return text
        return slice(*ends) if len(ends) > 1 else text if ends[0] is None else ends[0]

    return list(map(one, given)) or None


METRICS = ("logit_diff", "prob_diff", "prob", "kl")
metric = options.choice("--metric", METRICS, "What to read of the logits.")
direction = options.choice(
    "--direction", ("denoise", "noise"), "Clean into corrupt, or corrupt into clean."
)
layers = click.option(
    "--layer", "layers", type=click.IntRange(0), multiple=True, help="Only these layers."
)
positions = click.option(
    "--position",
    "positions",
    metavar="WHICH",
    multiple=True,
    help="Only these: a number such as -1, a slice such as 4: (or : for all), or a span's name.",
)
span_tokens = options.choice(
    "--span-tokens", ("last", "all"), "Which of a span's tokens are patched."
)
align = click.option(
    "--align", type=click.Choice(("start", "end")), help="Where positions count from."
)
