"""TransformerLens names for the places that lenstap reads and patches."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lenstap.core.errors import InputError

if TYPE_CHECKING:
    from torch import nn

    from lenstap.instrument.model.anatomy import Anatomy

FINAL = "ln_final.hook_out"
#: A sweep's short name for each place in a block, and the TransformerLens one.
BLOCK_SITES = {
    "resid_pre": "hook_resid_pre",
    "resid_post": "hook_resid_post",
    "attn_out": "hook_attn_out",
    "mlp_out": "hook_mlp_out",
    "head": "attn.hook_z",
}
_KINDS = {name: kind for kind, name in BLOCK_SITES.items()} | {
    "hook_in": "resid_pre",
    "hook_out": "resid_post",
    "attn.hook_out": "attn_out",
    "mlp.hook_out": "mlp_out",
}


@dataclass(frozen=True, eq=False)
class Site:
    """A module's input or output. The final norm counts as layer L."""

    kind: str
    layer: int
    module: "nn.Module"
    is_input: bool


def block_site(kind: str, layer: int) -> str:
    return f"blocks.{layer}.{BLOCK_SITES[kind]}"


def state_sites(n_layers: int) -> tuple[str, ...]:
    """The names of states 0 to L + 1."""
    leaving = (block_site("resid_post", layer) for layer in range(n_layers))
    return (block_site("resid_pre", 0), *leaving, FINAL)


def find_site(anatomy: "Anatomy", name: str) -> Site:
    if name == FINAL:
        # Without a final norm, the last two states are the same.
        last = anatomy.blocks[-1].module if anatomy.final_norm is None else anatomy.final_norm
        return Site("final", anatomy.n_layers, last, is_input=False)
    match = re.fullmatch(r"blocks\.(\d+)\.(.+)", name)
    if not match or match[2] not in _KINDS:
        known = ", ".join(f"blocks.N.{site}" for site in BLOCK_SITES.values())
        raise InputError(f"unknown site {name!r}; expected {known} or {FINAL}")
    kind, layer = _KINDS[match[2]], int(match[1])
    if layer >= anatomy.n_layers:
        raise InputError(f"{name} does not exist: the blocks are 0 to {anatomy.n_layers - 1}")
    block = anatomy.blocks[layer]
    inner = {
        "attn_out": block.attention_writer,
        "mlp_out": block.mlp_writer,
        "head": block.head_mixer,
    }
    module = inner.get(kind, block.module)
    if module is None:
        raise InputError(f"{anatomy.name} has no {kind} site in block {layer}")
    return Site(kind, layer, module, is_input=kind in ("resid_pre", "head"))
