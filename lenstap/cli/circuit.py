"""`lenstap circuit`."""

from typing import Any

import click

from lenstap.cli import options, pairs


@click.command("circuit")
@click.option(
    "--size",
    "sizes",
    type=click.IntRange(1),
    multiple=True,
    help="Edges in a circuit. Repeat it for several.  [default: 100, 400 and 1000]",
)
@click.option(
    "--edges",
    type=options.INPUT,
    help="Test this circuit, with no search: a results folder, a CSV table or a JSON file.",
)
@click.option(
    "--method",
    type=click.Choice(("learned", "exact")),
    help="Train the ranking, or patch the leading edges one at a time.  [default: learned]",
)
@click.option("--groups", metavar="COLUMN", help="Keep its equal rows on one side of the split.")
@options.count("--screen-pairs", "The most pairs that choose the edges. The rest test them.", 128)
@options.count("--steps", "Steps of learning, each on one pair.  [default: 400]", least=0)
@options.count("--exact-pairs", "For exact: pairs that the leaders are patched on.  [default: 32]")
@options.count("--leaders", "For exact: edges patched.  [default: twice the largest size]", least=0)
@pairs.metric
@options.seed
@pairs.shared_options
def command(sizes: tuple[int, ...], **given: Any) -> None:
    """Find a few edges that do a task, and test them on held-out pairs.

    FILE has pairs of prompts, as for 'lenstap patch'. The same command resumes.
    """

    def study(*arguments: Any, **settings: Any) -> Any:
        from lenstap.interventions.circuits.circuit import circuit

        return circuit(*arguments, sizes=sizes or None, **settings)

    pairs.run_on_pairs(study, usable=pairs.equally_long, **given)
