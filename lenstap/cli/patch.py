"""lenstap patch"""

from typing import Any

import click

from lenstap.cli import options, pairs
from lenstap.instrument.model.sites import BLOCK_SITES


@click.command("patch")
@pairs.choice("--site", tuple(BLOCK_SITES), "What to patch.")
@pairs.choice("--direction", ("denoise", "noise"), "Clean into corrupt, or corrupt into clean.")
@click.option(
    "--ablate",
    type=click.Choice(("zero", "mean")),
    help="Put zeros into the clean run, or the mean over the corrupt prompts (else the clean).",
)
@pairs.metric
@pairs.choice("--method", ("exact", "attribution"), "Attribution is a quick first-order estimate.")
@pairs.layers
@pairs.positions
@click.option("--head", "heads", type=click.IntRange(0), multiple=True, help="Only these heads.")
@click.option(
    "--neuron", "neurons", type=click.IntRange(0), multiple=True, help="These neurons, one by one."
)
@click.option(
    "--by-position/--all-positions",
    default=None,
    help="One position or span at a time, or all at once.  [default: all at once for heads only]",
)
@pairs.span_tokens
@pairs.align
@options.seed
@pairs.shared_options
def command(**settings: Any) -> None:
    """Sweep activation patches between clean and corrupt prompts, or ablations.

    FILE has clean, corrupt, right and wrong, or is laid out as EAP-IG's, auto-circuit's or
    CausalGym's files are. Answers keep their leading spaces. After an interruption, the same
    command resumes.
    """
    settings |= {name: settings[name] or None for name in ("layers", "heads", "neurons")}
    settings["positions"] = pairs.as_positions(settings["positions"])
    source = click.get_current_context().get_parameter_source("direction")
    if source is click.core.ParameterSource.DEFAULT:  # An ablation has a direction of its own.
        del settings["direction"]
    pairs.run_on_pairs(_sweep, needs_corrupt=settings["ablate"] is None, **settings)


def _sweep(*arguments: Any, **settings: Any) -> Any:
    from lenstap.interventions.sweeps.sweep import sweep

    return sweep(*arguments, details=True, **settings)
