"""`lenstap circuit`."""

from typing import Any

import click

from lenstap.cli import options, pairs
from lenstap.cli.edges import equally_long


@click.command("circuit")
@click.option(
    "--size",
    "sizes",
    type=click.IntRange(1),
    multiple=True,
    default=(100, 400, 1000),
    show_default=True,
    help="Edges in a circuit. Repeat it for several.",
)
@options.count("--screen-pairs", "The most pairs that choose the edges. The rest test them.", 128)
@options.count("--exact-pairs", "On how many of those the leaders are patched exactly.", 32)
@options.count("--leaders", "Edges patched exactly.  [default: twice the largest size]", least=0)
@pairs.metric
@options.seed
@pairs.shared_options
def command(**given: Any) -> None:
    """Find a few edges that do a task, and test them on held-out pairs.

    FILE has pairs of prompts, as for 'lenstap patch'. The same command resumes.
    """

    def study(*arguments: Any, **settings: Any) -> Any:
        from lenstap.interventions.circuits.circuit import circuit

        return circuit(*arguments, **settings)

    pairs.run_on_pairs(study, usable=equally_long, **given)
