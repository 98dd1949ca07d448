"""`lenstap edges`."""

from typing import Any

import click

from lenstap.cli import options, pairs


@click.command("edges")
@click.option("--sender", "senders", multiple=True, help="Only these: input, a8.h6, m3.")
@click.option("--receiver", "receivers", multiple=True, help="Only these: 'a9.h9<q>', m3, logits.")
@options.choice("--method", ("exact", "eap-ig"), "EAP-IG estimates all edges from a few gradients.")
@pairs.direction
@pairs.metric
@pairs.shared_options
def command(senders: tuple[str, ...], receivers: tuple[str, ...], **given: Any) -> None:
    """Patch the paths from heads and MLPs to what reads them.

    FILE has pairs of prompts, as for 'lenstap patch'. The same command resumes.
    """

    def study(*arguments: Any, **settings: Any) -> Any:
        from lenstap.interventions.circuits.edges import edges

        settings |= {"senders": senders or None, "receivers": receivers or None, "details": True}
        return edges(*arguments, **settings)

    pairs.run_on_pairs(study, usable=pairs.equally_long, **given)
