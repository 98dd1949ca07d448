"""The options of the two commands that run the replay engine."""

import click

memory_mb = click.option(
    "--memory-mb",
    type=click.IntRange(1),
    metavar="N",
    default=1024,
    show_default=True,
    help="Memory to stay within, beside the model.",
)
fast = click.option(
    "--fast/--no-fast",
    default=True,
    help="--no-fast runs an ordinary hooked forward for each patch.",
)
#: They change how a result is computed, and not the result.
HOW = ("memory_mb", "fast")
