"""Checks on the sites inside a block."""

import torch
from torch import Tensor

from lenstap.instrument.model.rounding import relative_error
from lenstap.instrument.model.sites import BLOCK_SITES, Site, block_site, sites_of_kind
from lenstap.interventions.patch import patch
from lenstap.studies.check.trial import CheckOutcome, ModelTrial

_SUBLAYERS = ("attn_out", "mlp_out", "head")
_INNER = ("q", "k", "v", "pattern", "neurons")
#: The slot at which one head is changed.
_SLOT = 2


def everywhere(trial: ModelTrial) -> list[str]:
    """The short names of the sites that every block has, and that its forward passes through."""
    layers = range(trial.anatomy.n_layers)
    return [kind for kind in BLOCK_SITES if all(block_site(kind, n) in trial.sites for n in layers)]


def sublayers(trial: ModelTrial) -> CheckOutcome:
    """Sweeps over parts of a block need their sites, and attribution needs them to add up."""
    present = everywhere(trial)
    if lacking := [kind for kind in _SUBLAYERS if kind not in present]:
        return CheckOutcome("limited", f"Some blocks have no site for {', '.join(lacking)}.")
    whole, halfway = zip(*(_sums(trial, n) for n in range(trial.anatomy.n_layers)), strict=True)
    if max(whole) > trial.tolerance:
        detail = "Attention and MLP outputs are there, but the block scales or normalises them."
        return CheckOutcome("limited", detail, max(whole))
    return trial.judge(
        max(*whole, *halfway),
        "Attention and MLP outputs add up to each block's change.",
        "resid_mid is not the stream between attention and MLP.",
    )


def inner_sites(trial: ModelTrial) -> CheckOutcome:
    """A head's query, key and value must act on that head, and each in its own way."""
    anatomy, present = trial.anatomy, everywhere(trial)
    for kind in "qkv":
        for site in sites_of_kind(anatomy, kind)[:1]:
            if site.name in trial.sites and not _acts_as_named(trial, site):
                return CheckOutcome(
                    "failed", f"Changing one head at {site.name} acts on something else."
                )
    if lacking := [kind for kind in _INNER if kind not in present]:
        return CheckOutcome("limited", f"Some blocks have no site for {', '.join(lacking)}.")
    if "head" not in present:
        return CheckOutcome(
            "limited", "There is no head site to compare the pattern and values with."
        )
    pattern, values, heads = (trial.sites[block_site(kind, 0)] for kind in ("pattern", "v", "head"))
    values = values.repeat_interleave(pattern.shape[1] // values.shape[2], 2)
    mixed = torch.einsum("rhqk,rkhd->rqhd", pattern.float(), values.float())
    if (error := relative_error(mixed.flatten(2), heads.flatten(2))) > trial.tolerance:
        detail = (
            "All sites are there, but heads are gated, scaled or normalised beside the pattern."
        )
        return CheckOutcome("limited", detail, error)
    return CheckOutcome("passed", "Each head's q, k and v act on it, and it is pattern × v.", error)


def _sums(trial: ModelTrial, layer: int) -> tuple[float, float]:
    """How far the sums are from the stream at the block's end, and between its sublayers."""
    anatomy, after = trial.anatomy, trial.state(layer + 1)
    stream, streams = trial.state(layer).to(after), []
    for kind, name in (("attn_out", "ln1"), ("mlp_out", "ln2")):
        stream = stream + trial.sites[block_site(kind, layer)].to(after)
        if anatomy.post_norm and (norm := anatomy.blocks[layer].parts.get(name)) is not None:
            stream = norm(stream)
        streams.append(stream)
    middle = trial.sites.get(block_site("resid_mid", layer), streams[0])
    return relative_error(streams[1], after), relative_error(streams[0], middle)


def _acts_as_named(trial: ModelTrial, site: Site) -> bool:
    """Negating keeps a head's length, so that a norm across heads does not spread the change."""
    head, pattern = (block_site(kind, site.layer) for kind in ("head", "pattern"))
    if head not in trial.sites:
        return True
    chosen = min(1, site.heads - 1)
    with patch(trial.anatomy, site.name, torch.neg, position=_SLOT, head=chosen):
        changed = trial.read([name for name in (head, pattern) if name in trial.sites])

    def change(name: str) -> Tensor:
        return (changed[name].float() - trial.sites[name].float()).square()

    by_slot_and_head = change(head).sum((0, 3))
    own = by_slot_and_head.sum(0).view(site.heads, -1).sum(1)
    # A query is read by its own token alone, and a value leaves the pattern as it was.
    stays = by_slot_and_head[_SLOT + 1 :].sum() <= 1e-6 * own.sum()
    moves_pattern = change(pattern).sum() > 0 if pattern in changed else site.kind != "v"
    return bool(
        own[chosen] > own.sum() / 2
        and stays == (site.kind == "q")
        and moves_pattern == (site.kind != "v")
    )
