"""The one table of the sites that lenstap reads and patches, and finding them by name."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lenstap.core.errors import InputError
from lenstap.instrument.model.indices import Indices, IndicesLike
from lenstap.instrument.model.placement import ColumnShare, is_parallel, place_of

if TYPE_CHECKING:  # The command line reads the table without importing torch.
    from torch import Tensor, nn

    from lenstap.instrument.model.anatomy import Anatomy

FINAL = "ln_final.hook_out"
#: Each short name and the TransformerLens one, in the order in which a block reaches them.
BLOCK_SITES = {
    "resid_pre": "hook_resid_pre",
    "q": "attn.hook_q",
    "k": "attn.hook_k",
    "v": "attn.hook_v",
    "pattern": "attn.hook_pattern",
    "head": "attn.hook_z",
    "attn_out": "hook_attn_out",
    "resid_mid": "hook_resid_mid",
    "neurons": "mlp.hook_post",
    "mlp_out": "hook_mlp_out",
    "resid_post": "hook_resid_post",
}
_KINDS = {spelling: kind for kind, name in BLOCK_SITES.items() for spelling in (kind, name)} | {
    "hook_in": "resid_pre",
    "hook_out": "resid_post",
    "attn.hook_out": "attn_out",
    "mlp.hook_out": "mlp_out",
}
#: A state's number, a short name, or a name such as "blocks.3.attn.hook_z" or "blocks.3.head".
SiteName = int | str


def block_site(kind: str, layer: int) -> str:
    return f"blocks.{layer}.{BLOCK_SITES[kind]}"


def state_sites(n_layers: int) -> tuple[str, ...]:
    """The names of states 0 to L + 1."""
    leaving = (block_site("resid_post", layer) for layer in range(n_layers))
    return (block_site("resid_pre", 0), *leaving, FINAL)


def site_names(sites: SiteName | Iterable[SiteName], n_layers: int) -> tuple[str, ...]:
    """TransformerLens names, each once and in the order given. Needs no model."""
    places = (place for site in listed(sites) for place in _places(site, n_layers))
    return tuple(dict.fromkeys(_name(*place) for place in places))


def listed(sites: Any) -> list[Any]:
    """One site or several, as a list."""
    plain = sites.tolist() if hasattr(sites, "tolist") else sites
    return list(plain) if isinstance(plain, Iterable) and not isinstance(plain, str) else [plain]


def _name(kind: str, layer: int) -> str:
    return FINAL if kind == "final" else block_site(kind, layer)


def _places(site: Any, n_layers: int) -> list[tuple[str, int]]:
    if not isinstance(site, str):
        if isinstance(site, bool) or site not in range(-n_layers - 2, n_layers + 2):
            raise InputError(f"states must be some of 0 to {n_layers + 1}; got {site!r}")
        site = state_sites(n_layers)[int(site)]
    if site == FINAL:
        return [("final", n_layers)]
    if site in _KINDS:
        return [(_KINDS[site], layer) for layer in range(n_layers)]
    match = re.fullmatch(r"blocks\.(\d+)\.(.+)", site)
    if not match or match[2] not in _KINDS:
        raise InputError(
            f"unknown site {site!r}; expected a state's number, one of {', '.join(BLOCK_SITES)}, "
            f"blocks.N. and then one of {', '.join(BLOCK_SITES.values())}, or {FINAL}"
        )
    if int(match[1]) >= n_layers:
        raise InputError(f"{site} does not exist: the blocks are 0 to {n_layers - 1}")
    return [(_KINDS[match[2]], int(match[1]))]


@dataclass(frozen=True, eq=False)
class Site:
    """A module's input or output, or a share of it. A pattern is formed inside its module."""

    kind: str
    #: The final norm counts as layer L.
    layer: int
    module: "nn.Module"
    is_input: bool
    #: For one token: (width,), (heads, d_head), or (heads, -1) for a pattern over the keys.
    shape: tuple[int, ...]
    share: ColumnShare | None = None
    #: Where one module stands in the stack several times: which of them this is, and of how many.
    turn: int = 0
    turns: int = 1

    @property
    def name(self) -> str:
        return _name(self.kind, self.layer)

    @property
    def has_heads(self) -> bool:
        return len(self.shape) == 2

    @property
    def heads(self) -> int:
        """1 at a site without heads. Keys and values count KV heads."""
        return self.shape[0] if self.has_heads else 1

    @property
    def width(self) -> int | None:
        """The numbers that a token has here, over all heads. A pattern's vary with the text."""
        return None if self.kind == "pattern" else math.prod(self.shape)

    @property
    def order(self) -> tuple[int, int]:
        """Sorts sites as a forward reaches them."""
        return self.layer, 0 if self.kind == "final" else list(BLOCK_SITES).index(self.kind)

    def choose_heads(self, heads: IndicesLike) -> tuple[int, ...] | None:
        """Their numbers, rising, or an error if one does not exist. None stays None."""
        if heads is None:
            return None
        if not self.has_heads:
            raise InputError(
                f"heads need a site that has them, such as blocks.N.attn.hook_z; got {self.name}"
            )
        return tuple(Indices.of(heads, "heads").all_among(self.heads, f"a head of {self.name}"))

    def activation(self, tensor: "Tensor") -> "Tensor":
        """[..., *shape] from the module's input or output."""
        if self.share is not None:
            groups, start, stop = self.share
            tensor = _grouped(tensor, groups)[..., start:stop].flatten(-2)
        return tensor.reshape(*tensor.shape[:-1], *self.shape) if self.has_heads else tensor

    def replaced(self, tensor: "Tensor", activation: "Tensor") -> "Tensor":
        """The module's input or output, with this activation in place of its own."""
        if self.share is None:
            return activation.reshape(tensor.shape)
        groups, start, stop = self.share
        grouped = _grouped(tensor, groups)
        own = activation.reshape(*grouped.shape[:-1], stop - start).to(grouped.dtype)
        return grouped.slice_scatter(own, grouped.ndim - 1, start, stop).reshape(tensor.shape)

    def by_token(self, activation: "Tensor") -> "Tensor":
        """To [rows, slots, *shape] and back: TransformerLens puts a pattern's heads first."""
        return activation.transpose(1, 2) if self.kind == "pattern" else activation


def _grouped(tensor: "Tensor", groups: int) -> "Tensor":
    return tensor.reshape(*tensor.shape[:-1], groups, tensor.shape[-1] // groups)


def find_site(anatomy: "Anatomy", name: SiteName) -> Site:
    """One site, or an error that says why the model lacks it."""
    (kind, layer), *others = _places(name, anatomy.n_layers)
    if others:
        raise InputError(f"{name!r} names a site in every block; pick one: {_name(kind, 0)!r}")
    if (site := _locate(anatomy, kind, layer)) is None:
        raise _lacking(anatomy, kind, f"block {layer}")
    return site


def find_sites(anatomy: "Anatomy", sites: SiteName | Iterable[SiteName]) -> tuple[Site, ...]:
    """Each once, in the order given. A short name means every block that has that site."""
    found: list[Site] = []
    for name in listed(sites):
        if isinstance(name, str) and name in _KINDS:
            if not (everywhere := sites_of_kind(anatomy, _KINDS[name])):
                raise _lacking(anatomy, _KINDS[name], "any block")
            found += everywhere
        else:
            found.append(find_site(anatomy, name))
    return tuple({site.name: site for site in found}.values())


def sites_of_kind(anatomy: "Anatomy", kind: str) -> list[Site]:
    """From the blocks that have one, which may be none."""
    located = (_locate(anatomy, kind, layer) for layer in range(anatomy.n_layers))
    return [site for site in located if site is not None]


def every_site(anatomy: "Anatomy") -> list[str]:
    """The names of all the sites that a model has, in the order of a forward."""
    sites = (site for kind in BLOCK_SITES for site in sites_of_kind(anatomy, kind))
    return [*(site.name for site in sorted(sites, key=lambda site: site.order)), FINAL]


def _lacking(anatomy: "Anatomy", kind: str, where: str) -> InputError:
    parallel = kind == "resid_mid" and is_parallel(anatomy)
    reason = ": its attention and MLP run side by side" if parallel else ""
    if anatomy.adapted:
        reason = "; give lt.adapt the parts= of a block, and n_heads="
    return InputError(f"{anatomy.name} has no {kind} site in {where}{reason}")


def _locate(anatomy: "Anatomy", kind: str, layer: int) -> Site | None:
    index = min(layer, anatomy.n_layers - 1)
    block = anatomy.blocks[index]
    if kind == "final" and anatomy.final_norm is not None:
        return Site(kind, layer, anatomy.final_norm, False, (anatomy.d_model,))
    place = place_of(anatomy, block, kind)
    if place.module is None or not all(place.shape):
        return None
    same = [other.module is block.module for other in anatomy.blocks]
    return Site(kind, layer, place.module, *place[1:], sum(same[:index]), sum(same))
