"""lenstap patch"""

from dataclasses import replace
from functools import partial
from typing import Any

import click
from click.core import ParameterSource

from lenstap.cli import options, pairs
from lenstap.instrument.model.sites import BLOCK_SITES


@click.command("patch")
@options.choice("--site", (*BLOCK_SITES, "router", "embed"), "What to patch.")
@click.option("--module", metavar="PATH", help="Patch this module's output, in place of a --site.")
@click.option("--donor", metavar="NAME", help="Another model, which makes the clean run.")
@pairs.direction
@click.option(
    "--ablate",
    type=click.Choice(("zero", "mean")),
    help="Put zeros into the clean run, or the mean over the corrupt prompts (else the clean).",
)
@options.choice("--metric", (*pairs.METRICS, "loss"), "What to read of the logits.")
@click.option(
    "--read",
    metavar="WHICH",
    multiple=True,
    help="Where the loss is taken, written as for --position.  [default: everywhere]",
)
@options.choice(
    "--method", ("exact", "attribution"), "Attribution is a quick first-order estimate."
)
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
def command(module: str | None, donor: str | None, **settings: Any) -> None:
    """Sweep activation patches between clean and corrupt prompts, or ablations.

    FILE has clean, corrupt, right and wrong, or is laid out as EAP-IG's, auto-circuit's or
    CausalGym's files are. Answers keep their leading spaces. After an interruption, the same
    command resumes.
    """
    settings |= {name: settings[name] or None for name in ("layers", "heads", "neurons")}
    settings |= {name: pairs.as_positions(settings[name]) for name in ("positions", "read")}
    source, default = click.get_current_context().get_parameter_source, ParameterSource.DEFAULT
    if source("direction") is default:  # An ablation has a direction of its own.
        del settings["direction"]
    if module is not None:
        if source("site") is not default:
            raise click.UsageError("give --site or --module, not both")
        settings["site"] = module
    lends = None if donor is None else replace(settings["model"], name=donor, revision=None)
    needs_corrupt = settings["ablate"] is None and donor is None
    pairs.run_on_pairs(partial(_sweep, lends), needs_corrupt=needs_corrupt, **settings)


def _sweep(lends: options.ModelChoice | None, model: Any, *arguments: Any, **settings: Any) -> Any:
    from lenstap.interventions.sweeps.sweep import sweep

    donor = lends and lends.load_weights(ranks=True)
    return sweep(model, *arguments, donor=donor, details=True, **settings)
