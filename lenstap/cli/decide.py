"""`lenstap decide`."""

from pathlib import Path
from typing import Any

import click

from lenstap.cli import options
from lenstap.cli.options import ModelChoice
from lenstap.cli.output import Output
from lenstap.cli.terminal import say
from lenstap.core.errors import InputError
from lenstap.studies.decisions.systems import CHOICE, GENERATION, import_system, require_systems
from lenstap.studies.decisions.task import EXAMPLES, TASKS, read_task

_task = click.option(
    "--task", type=click.Choice(list(TASKS)), help="One of the article's BANKING77 tasks."
)
_labels = click.option(
    "--labels",
    type=options.INPUT,
    metavar="FILE",
    help="The allowed labels: a table with label and, optionally, description.",
)
_price = click.option(
    "--price",
    multiple=True,
    metavar="SYSTEM=IN,OUT",
    help="The price of a million input and a million output tokens. Repeat for each system.",
)


@click.group("decide")
def command() -> None:
    """Compare fixed choice with generated labels."""


@command.command()
@click.argument("file", type=options.INPUT)
@_task
@_labels
@_price
@options.columns
@options.skip_bad_rows
@options.output
def score(file: Path, price: tuple[str, ...], out: Output, **reading: Any) -> None:
    """Score the recorded predictions in FILE.

    FILE has the columns system, label and prediction, and optionally id, text, error, latency (in
    seconds), latency_ms, cost, input_tokens, output_tokens and confidence.
    """
    from lenstap.studies.decisions.scoring import score_decisions

    result = score_decisions(file, prices=_prices(price), **reading)
    out.check()
    out.finish(result)


@command.command()
@click.argument("file", type=options.INPUT)
@options.model(default="HuggingFaceTB/SmolLM2-135M-Instruct")
@_task
@_labels
@click.option(
    "--examples",
    type=options.INPUT,
    metavar="FILE",
    help=f"Labelled messages to show in the prompt; {EXAMPLES} has one for each task's intents.",
)
@options.columns
@click.option(
    "--answer-prefix",
    metavar="TEXT",
    help="Begin every answer for the model, as with 'Label:'.  [default: only without a chat]",
)
@options.choice(
    "--label-length",
    ("sum", "mean"),
    "Rank labels by their log-probability, or by its mean over their tokens.",
)
@options.count("--max-new-tokens", "Longest generated answer.", 64)
@click.option("--generate/--no-generate", default=True, help="Answer by generation too.")
@click.option("--readout/--no-readout", default=True, help="Find where the labels separate.")
@click.option(
    "--system",
    multiple=True,
    metavar="NAME=FILE.py:FUNCTION",
    help="Run another system too, as FUNCTION(text, labels). MODULE:FUNCTION also works.",
)
@_price
@options.count("--batch-size", "Most messages in a batch.", 32)
@options.bos
@options.seed
@options.skip_bad_rows
@options.output
def run(
    file: Path,
    model: ModelChoice,
    system: tuple[str, ...],
    price: tuple[str, ...],
    out: Output,
    **settings: Any,
) -> None:
    """Have one model label the messages in FILE, by fixed choice and by generation.

    FILE has the columns text and label (or category), and optionally id and group. builtin:pairs
    stands for twelve contrasting pairs. An interrupted run resumes when it is repeated, and
    asks again where a --system failed.
    """
    reading = {name: settings.pop(name) for name in ("task", "labels", "examples", "columns")}
    task = read_task(file, **reading, skip_bad_rows=settings["skip_bad_rows"])
    systems = {name: import_system(target) for name, target in _by_name("--system", system).items()}
    require_systems(systems)
    out.check(ignore=("batch_size",))

    from lenstap.studies.decisions.scoring import checked_prices

    prices = checked_prices(
        _prices(price), [CHOICE, *[GENERATION] * settings["generate"], *systems]
    )

    from lenstap.studies.decisions.experiment import decide

    network, tokenizer = model.load()
    settings |= {"systems": systems, "prices": prices, "checkpoint": out.work_folder()}
    result = decide(network, task, tokenizer=tokenizer, progress=out.progress, **settings)
    failed = result.predictions.dropna(subset="error")["system"].isin(list(systems)).any()
    out.finish(result, keep_work=failed)
    if failed:
        say("Repeat the command to ask again where a system failed; the other answers are kept.")


def _by_name(option: str, values: tuple[str, ...]) -> dict[str, str]:
    named = {}
    for value in values:
        name, _, setting = value.rpartition("=")
        if not name or name in named:
            raise InputError(f"{option} {value!r} must start with a name of its own, and then =")
        named[name] = setting
    return named


def _prices(values: tuple[str, ...]) -> dict[str, tuple[float, float]]:
    prices = {}
    for name, text in _by_name("--price", values).items():
        try:
            for_input, for_output = map(float, text.split(","))
        except ValueError:
            raise InputError(
                f"--price needs two numbers, as in {name}=1.5,6; got {text!r}"
            ) from None
        prices[name] = (for_input, for_output)
    return prices
