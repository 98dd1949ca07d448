"""`lenstap edges`."""

from collections.abc import Sequence
from typing import Any

import click

from lenstap.cli import pairs
from lenstap.core.errors import InputError


def equally_long(clean: Sequence[int], corrupt: Sequence[int]) -> None:
    if len(clean) != len(corrupt):
        raise InputError(
            f"the prompts have {len(clean)} and {len(corrupt)} tokens, and must be equally long"
        )


@click.command("edges")
@click.option("--sender", "senders", multiple=True, help="Only these: input, a8.h6, m3.")
@click.option("--receiver", "receivers", multiple=True, help="Only these: 'a9.h9<q>', m3, logits.")
@pairs.choice("--method", ("exact", "eap-ig"), "EAP-IG estimates all edges from a few gradients.")
@pairs.choice("--direction", ("denoise", "noise"), "Clean into corrupt, or corrupt into clean.")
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

    pairs.run_on_pairs(study, usable=equally_long, **given)
