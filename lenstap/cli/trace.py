"""lenstap trace"""

from typing import Any

import click

from lenstap.cli import options, pairs

_SITES = ("resid_post", "resid_pre", "resid_mid", "mlp_out", "attn_out")


@click.command("trace")
@click.option("--span", default="subject", show_default=True, help="The span to hide under noise.")
@options.choice("--site", _SITES, "What to restore.")
@options.number("--window", click.IntRange(1), 1, "How many blocks to restore together.")
@options.number(
    "--noise",
    click.FloatRange(0, min_open=True),
    3.0,
    "In standard deviations of the span's embeddings.",
)
@options.number("--samples", click.IntRange(1, 1000), 10, "Draws of the noise for each fact.")
@click.option("--known-only", is_flag=True, help="Leave out facts that the model gets wrong.")
@pairs.layers
@pairs.positions
@pairs.span_tokens
@pairs.align
@options.seed
@pairs.shared_options
def command(**settings: Any) -> None:
    """Trace where a model recalls facts: hide the subject under noise, and restore each state.

    FILE has prompt, subject and answer, or is laid out as ROME's facts are. After an
    interruption, the same command resumes.
    """
    settings["layers"] = settings["layers"] or None
    settings["positions"] = pairs.as_positions(settings["positions"])
    pairs.run_on_pairs(_trace, metric="prob", needs_corrupt=False, **settings)


def _trace(model: Any, clean: Any, corrupt: Any, *, metric: str, **settings: Any) -> Any:
    from lenstap.interventions.sweeps.tracing import causal_trace

    return causal_trace(model, clean, details=True, **settings)
